"""API keys, the cluster secret, hub tokens and TLS."""

import re
import ssl
import stat
import subprocess

import grpc
import httpx
import pytest

from kvbaton import AsyncClient, KvbatonError
from kvbaton.cluster.credentials import read_credentials
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import open_channel
from kvbaton_core.rpc.secret import ADMIN_HEADER, derive, find_or_make_secret
from kvbaton_core.settings import Settings
from kvbaton_core.stubs.admin_pb2 import DrainRequest, ScaleRequest
from kvbaton_core.stubs.admin_pb2_grpc import AdminStub
from kvbaton_core.stubs.worker_pb2 import CountersRequest
from kvbaton_core.stubs.worker_pb2_grpc import MonitorStub
from tests.support.engines import prompt_of
from tests.support.peering import ADMIN_TOKEN, PEERING
from tests.support.programs import need_program

A, B, C = (letter * 16 for letter in "abc")
KEY_FILE = f"# our keys\n{A}\n{B} sales\n{C} sales  # the second desk\n"


def credentials(**settings):
    return read_credentials(Settings(**settings), print)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / "file")

    return save


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Two certificates for 127.0.0.1, as settings."""
    folder, pairs = tmp_path_factory.mktemp("tls"), []
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    for name in ("ours", "other"):
        pairs.append({"tls_cert": str(folder / f"{name}.crt"), "tls_key": str(folder / f"{name}.key")})
        options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", pairs[-1]["tls_cert"], "-keyout"]
        subprocess.run([need_program("openssl"), *request.split(), *options, pairs[-1]["tls_key"]], check=True)
    return pairs


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "198.18.0.1", "example.invalid"])
def test_beyond_loopback_takes_a_key_or_a_waiver(host):
    with pytest.raises(SetupError, match=r"needs an API key.*--allow-anonymous"):
        credentials(host=host)
    assert credentials(host=host, api_key=A).api_keys == {A: ""}
    assert credentials(host=host, allow_anonymous=True).api_keys == {}
    with pytest.raises(SetupError, match="remove one of them"):
        credentials(host=host, api_key=A, allow_anonymous=True)


@pytest.mark.parametrize(
    "content",
    [
        KEY_FILE,
        KEY_FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        KEY_FILE.encode("utf-16"),
        KEY_FILE.replace(" sales", "\tsales").replace("\n", " \n\n  ").rstrip(),
    ],
)
def test_a_key_file_as_people_save_it(saved, content):
    assert credentials(api_key_file=saved(content)).api_keys == {A: "", B: "sales", C: "sales"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing yet\n", "holds no key"),
        (f"{A}\nsales: {B}\n", "line 2 .* should begin with a key"),
        (f"- {A}\n", "line 1 .* should begin with a key"),
        (f"{A},sales\n", "line 1 .* no quotes or commas"),
        (f"{A} sales\n{A} legal\n", "line 2 .* a second tenant"),
        (b"\x80\x81", "is not text"),
    ],
)
def test_a_bad_key_file_is_refused_without_quoting_it(saved, content, message):
    with pytest.raises(SetupError, match=message) as refusal:
        credentials(api_key_file=saved(content))
    assert not re.search(f"{A}|{B}", str(refusal.value))


def test_a_key_and_a_secret_are_made_once_and_for_their_owner_alone(tmp_path, monkeypatch):
    keys, secret = tmp_path / "new" / "keys", tmp_path / "ray" / "auth_token"
    monkeypatch.delenv("RAY_AUTH_TOKEN")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(secret))
    made = credentials(api_key_file=str(keys))
    assert (list(made.api_keys), made.secret) == (keys.read_text().split(), secret.read_text().strip())
    assert credentials(api_key_file=str(keys)) == made
    assert [stat.S_IMODE(path.stat().st_mode) for path in (keys, secret)] == [0o600] * 2


def test_the_hub_token_comes_from_a_variable_or_a_file(saved, monkeypatch):
    monkeypatch.setenv("MINE", "hf_one")
    assert credentials(token_source="env:MINE").hub_token == "hf_one"
    assert credentials(token_source="file:" + saved("hf_two\r\n".encode("utf-8-sig"))).hub_token == "hf_two"
    for source, message in (("env:UNSET", "variable UNSET, which holds no token"), ("hf_pasted", "env:NAME or file")):
        with pytest.raises(SetupError, match=message) as refusal:
            credentials(token_source=source)
        assert "hf_pasted" not in str(refusal.value)


def test_printing_settings_or_credentials_shows_no_secret(pem, monkeypatch):
    monkeypatch.setenv("MINE", "hf_one")
    settings = Settings(api_key=A, token_source="env:MINE", redis_url="redis://:hunter2@127.0.0.1", **pem[0])
    shown = repr([settings, read_credentials(settings, print), PEERING])
    secrets = (A, "hf_one", "hunter2", "PRIVATE KEY", find_or_make_secret(), PEERING.token)
    assert [secret for secret in secrets if secret in shown] == []


def test_tls_files_that_cannot_work(pem):
    ours, other = pem
    for settings, message in (
        ({"tls_cert": ours["tls_cert"]}, "needs both"),
        (ours | {"tls_key": other["tls_key"]}, "do not match"),
        (ours | {"tls_key": ours["tls_cert"]}, "must be PEM"),
        (ours | {"tls_cert": "missing.pem"}, "cannot read tls_cert /.*/missing.pem"),
    ):
        with pytest.raises(SetupError, match=message):
            credentials(**settings)


async def test_both_doors_speak_tls_and_nothing_else(start_cluster, pem):
    cluster = await start_cluster("decode")
    record = (await cluster.add_router(tls=credentials(**pem[0]).tls)).record
    async with AsyncClient(record.grpc, tls=pem[0]["tls_cert"]) as client:
        assert (await client.generate([1, 2], max_tokens=2, ignore_eos=True).result()).usage.completion_tokens == 2
    for tls in (False, pem[1]["tls_cert"]):
        async with AsyncClient(record.grpc, tls=tls) as client:
            with pytest.raises(KvbatonError, match=r"not available.*--tls"):
                await client.status()
    async with httpx.AsyncClient(verify=ssl.create_default_context(cafile=pem[0]["tls_cert"]), trust_env=False) as http:
        assert (await http.get(f"https://{record.http}/health")).status_code == 200
        with pytest.raises(httpx.TransportError):
            await http.get(f"http://{record.http}/health")


async def test_a_key_opens_inference_and_only_its_tenant_shares_its_cache(start_cluster):
    cluster = await start_cluster("decode", api_key={"": A, "sales": [B, C]})
    record = cluster.router.record

    async def cached(key):
        async with AsyncClient(record.grpc, api_key=key) as client:
            return (await client.generate(prompt_of(33, "shared"), max_tokens=1).result()).usage.cached_tokens

    assert [await cached(key) for key in (B, A, C)] == [0, 0, 32]
    async with httpx.AsyncClient(base_url=f"http://{record.http}", trust_env=False) as http:
        for key, message in ((None, "needs an API key"), (A[:-1], "is wrong"), (ADMIN_TOKEN, "is wrong")):
            with pytest.raises(KvbatonError, match=message) as refusal:
                await cached(key)
            reply = await http.get("/v1/models", headers={"authorization": f"Bearer {key}"} if key else {})
            assert (refusal.value.code, reply.status_code) == (grpc.StatusCode.UNAUTHENTICATED, 401)
        assert (await http.get("/v1/models", headers={"authorization": f"bearer {A}"})).status_code == 200
        assert (await http.get("/health")).status_code == 200


async def test_admin_calls_and_workers_take_their_own_token_and_no_other(start_cluster):
    cluster = await start_cluster("decode", api_key=A)
    foreign = derive("another cluster's secret", "admin")
    async with (
        open_channel(cluster.router.record.grpc) as router,
        open_channel(cluster.workers[0].record.address) as worker,
    ):
        admin, monitor, ((peer_header, _),) = AdminStub(router), MonitorStub(worker), PEERING.metadata
        for metadata in ((), [("authorization", f"Bearer {A}")], [(ADMIN_HEADER, foreign), (peer_header, ADMIN_TOKEN)]):
            for call in (
                admin.Scale(ScaleRequest(decode=2), metadata=metadata),
                admin.Drain(DrainRequest(worker_id=cluster.workers[0].id), metadata=metadata),
                monitor.GetCounters(CountersRequest(), metadata=metadata),
            ):
                assert await call.code() is grpc.StatusCode.UNAUTHENTICATED
        assert await monitor.GetCounters(CountersRequest(), metadata=PEERING.metadata).code() is grpc.StatusCode.OK
