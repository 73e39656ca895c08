"""The cluster as other programs see it."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from google.protobuf.json_format import ParseDict
from google.rpc.error_details_pb2 import ErrorInfo

from kvbaton import Client
from kvbaton_core.rpc.network import open_channel
from kvbaton_core.stubs.inference_pb2 import FINISH_REASON_LENGTH, Chunk, GenerateRequest
from kvbaton_core.stubs.inference_pb2_grpc import InferenceStub
from tests.support.models import REAL_MODEL, downloaded
from tests.support.programs import KVBATON, need_program
from tests.support.served import Served

pytestmark = pytest.mark.slow
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


async def test_grpcurl_needs_no_proto_file(start_cluster):
    grpcurl, cluster = need_program("grpcurl"), await start_cluster("prefill", "decode")

    async def call(method, request):
        command = [grpcurl, "-plaintext", "-d", json.dumps(request), cluster.router.record.grpc, method]
        output = await asyncio.to_thread(subprocess.check_output, command, stderr=subprocess.PIPE, text=True)
        return json.loads("[" + output.replace("}\n{", "},{") + "]")

    assert await call("grpc.health.v1.Health/Check", {}) == [{"status": "SERVING"}]
    request = {"messages": [{"role": "user", "content": "hi"}], "sampling": {"max_tokens": 3, "ignore_eos": True}}
    *_, last = chunks = [ParseDict(chunk, Chunk()) for chunk in await call("kvbaton.v1.Inference/Chat", request)]
    assert (len(chunks), last.finish_reason, last.usage.completion_tokens) == (3, FINISH_REASON_LENGTH, 3)
    (listed,) = await call("kvbaton.v1.Inference/ListModels", {})
    assert [model["name"] for model in listed["models"]] == ["tiny"]
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        await call("kvbaton.v1.Inference/Chat", request | {"sampling": {"top_p": 2}})
    assert '"reason": "INVALID_FIELD"' in refusal.value.stderr
    assert '"field": "sampling.top_p"' in refusal.value.stderr


async def test_grpcio_status_reads_an_errors_details(start_cluster):
    from grpc_status import rpc_status

    cluster, info = await start_cluster("decode"), ErrorInfo()
    async with open_channel(cluster.client.address) as channel:
        for request, reason in (
            (GenerateRequest(prompt_token_ids=[1] * 2048), "CONTEXT_LENGTH_EXCEEDED"),
            (GenerateRequest(prompt="hi", model="\U0001f600 %41" * 200), "MODEL_NOT_FOUND"),
        ):
            status = await rpc_status.aio.from_call(InferenceStub(channel).Generate(request))
            assert (status.details[0].Unpack(info), info.reason, info.domain) == (True, reason, "kvbaton")


@pytest.mark.skipif(sys.platform != "linux", reason="strace is for Linux")
def test_with_the_model_cached_nothing_leaves_the_machine(tmp_path):
    strace, trace = need_program("strace"), tmp_path / "trace"
    downloaded()
    command = [strace, "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", trace, KVBATON]
    with (
        Served(REAL_MODEL, command=command, transport="ray", placement="split", dtype="auto") as served,
        Client(served.address) as client,
    ):
        assert client.chat("Why is the sky blue?", max_tokens=4).result().timings.transfer_bytes > 0
        sockets = [socket for process in served.descendants() for socket in process.net_connections()]
        has_bfloat16 = {"avx512_bf16", "AuthenticAMD"} <= set(Path("/proc/cpuinfo").read_text().split())
        assert f"CPU kernels, {'bfloat16' if has_bfloat16 else 'float32'}" in served.output

    listening = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
    contacted = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert listening and listening <= LOOPBACK
    assert contacted and contacted <= LOOPBACK
    assert "htons(53)" not in trace.read_text()
