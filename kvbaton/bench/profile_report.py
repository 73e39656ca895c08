"""The report of `kvbaton profile`. Its JSON is the profile itself."""

from kvbaton.planner.profile import Profile
from kvbaton.reports.report import Column, Lines, Report, Series, Table, figure

_MS = Column("ms", "ms", ",.1f")
_TOKENS_PER_SECOND = Column("tokens_per_second", "tokens/s", ",.0f")


def profile_report(profile: Profile, notes: list[str]) -> Report:
    prefills = [each.model_dump() | {"tokens_per_second": 1000 * each.tokens / each.ms} for each in profile.prefill]
    decodes = [each.model_dump() | {"tokens_per_second": 1000 * each.streams / each.ms} for each in profile.decode]
    transfers = [each.model_dump() | {"gb_per_second": each.bytes / each.ms / 1e6} for each in profile.transfer]
    batch_columns = (Column("streams", "decode: streams", ","), Column("context_tokens", "context", ",.0f"))
    link_columns = (Column("tokens", "transfer: tokens", ","), Column("bytes", "bytes", ","))
    tables = [
        Table("Prefill", (Column("tokens", "prefill: tokens", ","), _MS, _TOKENS_PER_SECOND), prefills),
        Table("Decode step", (*batch_columns, _MS, _TOKENS_PER_SECOND), decodes),
        Table("Transfer", (*link_columns, _MS, Column("gb_per_second", "GB/s", ".2f")), transfers),
    ]
    prefill_rate, decode_rate = (max(row["tokens_per_second"] for row in rows) for rows in (prefills, decodes))
    alone = decodes[0]["tokens_per_second"]
    verdict = [
        f"One worker prefills up to {figure(prefill_rate)} tokens/s, and decodes {figure(alone)} "
        f"tokens/s for one stream and up to {figure(decode_rate)} in a batch."
    ]
    if profile.transfer:
        kind = profile.worker_kind()
        made, carried = prefill_rate * kind.kv_bytes_per_token / 1e9, kind.link.bytes_per_second / 1e9
        too_slow = ", which is too slow for splitting to pay" * (carried < made)
        verdict.append(f"It makes KV at {figure(made)} GB/s, and the link carries {figure(carried)} GB/s{too_slow}.")
    else:
        verdict.append("No transfer was timed: that takes a worker in each pool, and KV that can move.")
    notes = [f"It holds {profile.kv_tokens:,} tokens of KV. The router adds {profile.request_ms:.1f} ms.", *notes]
    if any(profile.crowding):
        prefill, decode = profile.crowding
        notes.append(f"Beside a busy worker on its host, prefill takes {prefill:.0%} longer and decode {decode:.0%}.")
    if profile.draft_tokens:
        notes.append("Steps were timed with no drafts. `kvbaton plan --acceptance` adds what speculation gains.")
    precision = ", 8-bit weights" * bool(profile.weight_bits) + ", 16-bit KV" * bool(profile.kv_bits)
    basis = f"Measured on {profile.model}, with the {profile.kv_format.engine} engine{precision}."
    tables = [table for table in tables if table.rows]
    return Report("profile", verdict, basis, tables, _plots(profile), notes, profile.model_dump(mode="json"))


def _plots(profile: Profile) -> list[Lines]:
    batches: list[list[tuple[float, float]]] = []
    names = []
    for point in profile.decode:
        if point.streams == 1 or not batches:
            batches.append([])
            names.append(f"context of about {point.context_tokens:,.0f}")
        batches[-1].append((point.streams, point.ms))
    prefill = Series("measured", [(point.tokens, point.ms) for point in profile.prefill])
    transfer = Series("measured", [(point.bytes / 1e6, point.ms) for point in profile.transfer])
    plots = [
        Lines("Prefill", "prompt tokens", "ms", [prefill]),
        Lines("Decode step", "streams", "ms", list(map(Series, names, batches)), whole_x=True),
    ]
    return plots + [Lines("Transfer", "MB", "ms", [transfer])] * bool(profile.transfer)
