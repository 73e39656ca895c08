"""Resuming an answer by hand, as inference.proto describes it."""

from kvbaton.connection import translating_errors
from kvbaton_core.rpc.network import open_channel
from kvbaton_core.stubs import inference_pb2 as pb
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub


def after(chunks, request):
    """Returns the request that resumes an answer after these chunks."""
    resumed = type(request)()
    resumed.CopyFrom(request)
    for chunk in chunks:
        resumed.resume.token = chunk.resume_token
        resumed.resume.token_ids.extend(chunk.token_ids)
        resumed.resume.choices.extend([chunk.choice] * len(chunk.token_ids))
    return resumed


async def chunks_from(router, request, key=None, most=None):
    """Returns a call's chunks, and hangs up after `most`."""
    chunks, metadata = [], [("authorization", f"Bearer {key}")] if key else []
    async with open_channel(router.record.grpc) as channel:
        stub = InferenceStub(channel)
        with translating_errors(router.record.grpc):
            async for chunk in (stub.Chat if isinstance(request, pb.ChatRequest) else stub.Generate)(
                request, metadata=metadata
            ):
                chunks.append(chunk)
                if len(chunks) == most:
                    break
    return chunks
