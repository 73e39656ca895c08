"""Lays a step's spans out as tables of integers. The kernels take every length and page from these, on the device."""

from array import array
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from kvbaton_core.engine.builtin.model import Span
from kvbaton_core.kv.format import pages_for

SHORT_SPAN = 16
"""The most tokens in a short span: a stream's token with its drafts, or the end of a prompt."""
PIECES = 64
"""About how many pieces a step's contexts are cut into, so that few streams still fill the GPU."""
_LEAST_PIECE_TOKENS = 128
ENOUGH_TILES = 16
"""With eight KV heads, this is about one program for each processor of a large GPU."""


class Row(NamedTuple):
    """One token of the step. The defaults are padding, which has no page and so stores no KV."""

    token: int = 0
    position: int = -1
    table: int = 0
    """Where its sequence's pages begin in `Batch.pages`."""
    first_partial: int = 0
    """Where the results of its pieces begin, if its context is cut."""
    partials: int = 0


class Tile(NamedTuple):
    """Consecutive rows of one span, and the piece of their context that one program reads. The defaults are padding."""

    first_row: int = 0
    rows: int = 0
    piece: int = 0
    pieces: int = 1


@dataclass(frozen=True, slots=True)
class Batch:
    """A `Plan` on the device, in int32."""

    rows: Tensor
    short_tiles: Tensor
    long_tiles: Tensor
    pages: Tensor
    merged_rows: int
    partials: int


class Plan:
    """The rows and tiles of a step, with the short spans first.

    Their contexts are cut into pieces, whose partial results are then merged. So are those of long spans, if these have
    too few tiles to fill the GPU, as with a few new tokens after a long cached prefix.
    """

    def __init__(self, spans: list[Span], block_size: int, short_tile_rows: int, long_tile_rows: int) -> None:
        self.rows: list[Row] = []
        self.pages = array("i")
        self.partials = 0
        self._block_size = block_size
        self._short_tile_rows = short_tile_rows
        self._ends: dict[int, int] = {}

        short = [span for span in spans if len(span.tokens) <= SHORT_SPAN]
        long = [span for span in spans if len(span.tokens) > SHORT_SPAN]
        self.spans = short + long  # in the order of the rows
        self.short_tiles = self._add(short, short_tile_rows, cut=True)
        short_rows = len(self.rows)
        cut = sum(pages_for(len(span.tokens), long_tile_rows) for span in long) < ENOUGH_TILES
        self.long_tiles = self._add(long, long_tile_rows, cut)[::-1]  # later tiles read more, so they start first
        self.merged_rows = len(self.rows) if cut else short_rows
        self.logit_rows = [self._ends[id(span)] - back for span in spans for back in range(span.logit_rows, 0, -1)]

    def pad(self, rows: int) -> None:
        """Gives a plan of short spans the shapes that every such plan of up to `rows` rows can be given."""
        self.rows += [Row()] * (rows - len(self.rows))
        self.short_tiles += [Tile()] * (rows + PIECES - len(self.short_tiles))
        self.merged_rows, self.partials = rows, rows + PIECES * self._short_tile_rows

    def to(self, device: torch.device) -> Batch:
        rows, short_tiles, long_tiles = (
            upload(array("i", chain.from_iterable(records)), device).view(-1, len(kind._fields))
            for records, kind in ((self.rows, Row), (self.short_tiles, Tile), (self.long_tiles, Tile))
        )
        return Batch(rows, short_tiles, long_tiles, upload(self.pages, device), self.merged_rows, self.partials)

    def _add(self, spans: list[Span], tile_rows: int, cut: bool) -> list[Tile]:
        """Adds the spans' rows and pages, and returns their tiles. Pieces are of one size, to spread the work."""
        context = sum(_end(span) * pages_for(len(span.tokens), tile_rows) for span in spans)
        piece_tokens, tiles = max(_LEAST_PIECE_TOKENS, pages_for(context, PIECES)), []
        for span in spans:
            pieces = pages_for(_end(span), piece_tokens) if cut else 1
            self._ends[id(span)] = end = len(self.rows) + len(span.tokens)
            for first in range(len(self.rows), end, tile_rows):
                tiles += [Tile(first, min(tile_rows, end - first), piece, pieces) for piece in range(pieces)]
            for position, token in enumerate(span.tokens, span.start):
                self.rows.append(Row(token, position, len(self.pages), self.partials, pieces))
                self.partials += pieces if cut else 0
            self.pages.fromlist(span.pages[: pages_for(_end(span), self._block_size)])
        return tiles


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = None) -> Tensor:
    """Queues a copy of the values to the device. A copy from memory that is not pinned could wait for the pass."""
    host = torch.from_numpy(np.asarray(values, dtype))
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def _end(span: Span) -> int:
    return span.start + len(span.tokens)
