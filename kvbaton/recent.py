"""A cluster's recent requests: fetching them, and writing them out as a trace."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count

from grpc import StatusCode

from kvbaton.connection import Connection, translating_errors
from kvbaton_core.errors import KvbatonError
from kvbaton_core.stubs.admin_pb2 import RequestsQuery
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub
from router.insight.overview import Recent
from router.insight.record import PREFIX_TOKENS, Record, unpack_records
from router.insight.tallies import unpack_tallies

_ALL = 2**32 - 1
_TIMEOUT_SECONDS = 15


def fetch_recent(connection: Connection, most: int = _ALL, model: str = "") -> Recent:
    """Returns the latest requests of a model, its adapters' included, or else of all models."""
    try:
        with connection.open() as channel, translating_errors(connection.address):
            call = AdminStub(channel).ListRequests
            replies = list(call(RequestsQuery(count=most, model=model), _TIMEOUT_SECONDS, connection.status_metadata))
    except KvbatonError as error:
        if error.code is StatusCode.UNIMPLEMENTED:
            raise KvbatonError(error.code, "this cluster runs an older kvbaton, which keeps no requests") from None
        raise
    records = unpack_records(record for reply in replies for record in reply.records)
    return Recent(records, unpack_tallies(replies[0].tallies), replies[0].own_only, most)


def trace_lines(records: Sequence[Record]) -> Iterator[str]:
    """Yields a JSON line for each request, for `kvbaton plan --trace`.

    Prefixes are numbered afresh, so a trace shows which prompts begin alike, and nothing of what they say.
    A request with no token is written with none, which `kvbaton plan` counts and leaves out.
    """
    numbers = count()
    id_of: dict[str, int] = defaultdict(lambda: next(numbers))
    for record in records:
        ids = [id_of[name] for name in record.prefix_names]
        ids += [next(numbers) for _ in range(len(ids) * PREFIX_TOKENS, record.prompt_tokens, PREFIX_TOKENS)]
        row = {
            "timestamp_ms": round((record.arrived_at - records[0].arrived_at) * 1000, 3),
            "input_tokens": record.prompt_tokens,
            "output_tokens": record.timings.predicted_n,
            "tokens_per_hash": PREFIX_TOKENS,
            "hash_ids": ids,
        }
        yield json.dumps(row) + "\n"
