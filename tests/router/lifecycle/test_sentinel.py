"""A Redis behind real Sentinels: the check at the start, and fail-overs to a replica that lags."""

import asyncio
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest
from redis import Redis, RedisError

from kvbaton import KvbatonError
from kvbaton.cluster.redis_server import RedisUnreachableError, check_redis
from kvbaton_core.errors import SetupError
from kvbaton_core.registry.interface import IndexChange, SegmentEntry, StoredResponse
from kvbaton_core.registry.limits import Amount
from kvbaton_core.registry.redis import RedisRegistry
from kvbaton_core.registry.sentinel_url import SentinelUrl
from kvbaton_core.rpc.network import free_port
from kvbaton_core.tenants import TenantFile
from tests.core.test_registry import WORKER, A
from tests.support.engines import GREEDY, prompt_of
from tests.support.programs import need_program
from tests.support.waiting import eventually, soon

PASSWORD, SENTINEL_PASSWORD = "hunter@1", "hunter@2"


class Servers:
    """A primary, its replica and a Sentinel. The URL first names another Sentinel, which is down."""

    def __init__(self, program, folder, stack, tls=False):
        self._program, self._folder, self._stack, self._tls = program, folder, stack, tls
        self.processes, self.ports = {}, {}
        data = f"requirepass {PASSWORD}\nmasterauth {PASSWORD}\nrepl-diskless-sync-delay 0\nsave ''"
        self.primary = self._start("primary", data, PASSWORD)
        self.replica = self._start("replica", f"{data}\nreplicaof 127.0.0.1 {self.ports['primary']}", PASSWORD)
        watch = f"monitor kv 127.0.0.1 {self.ports['primary']} 1", f"auth-pass kv {PASSWORD}"
        config = [f"sentinel {line}" for line in (*watch, "down-after-milliseconds kv 2000")]
        config.append(f"requirepass {SENTINEL_PASSWORD}")
        self.sentinel = self._start("sentinel", "\n".join(config), SENTINEL_PASSWORD, "--sentinel")
        hosts = f"127.0.0.1:{free_port('127.0.0.1', 0, '')},127.0.0.1:{self.ports['sentinel']}"
        self.url = f"redis{'s' * tls}+sentinel://:hunter%401@{hosts}/kv/2?sentinel_password=hunter%402"

    def _start(self, name, config, password, *flags):
        port = self.ports[name] = free_port("127.0.0.1", 0, "")
        (folder := self._folder / name).mkdir()
        tls = f"port 0\ntls-port {port}\ntls-replication yes\ntls-auth-clients no\ntls-key-file ../key.pem\n"
        tls += "tls-cert-file ../cert.pem\ntls-ca-cert-file ../cert.pem"
        (folder / "conf").write_text(f"bind 127.0.0.1\n{tls if self._tls else f'port {port}'}\n{config}\n")
        command = [self._program, folder / "conf", *flags, "--logfile", "log"]
        process = self.processes[name] = self._stack.enter_context(subprocess.Popen(command, cwd=folder))
        self._stack.callback(process.kill)
        trust = {"ssl": True, "ssl_ca_certs": self._folder / "cert.pem"} if self._tls else {}
        client = self._stack.enter_context(Redis("127.0.0.1", port, password=password, protocol=2, **trust))

        def answers():
            with suppress(RedisError):
                return client.ping()

        soon(answers)
        return client

    async def cut_replica_off(self):
        """From now on the replica misses every write."""
        await eventually(lambda: [each for each in self.sentinel.sentinel_slaves("kv") if each["flags"] == "slave"])
        self.primary.set("last", 1)  # its link is up before the writes since its first copy have come
        await eventually(lambda: self.replica.info()["master_link_status"] == "up" and self.replica.get("last"))
        self.replica.config_set("masterauth", "wrong")
        self.primary.client_kill_filter(_type="replica")

    def fail(self, how):
        if how == "demoted":  # and it takes writes for another ten seconds or so
            self.sentinel.execute_command("SENTINEL", "FAILOVER", "kv")
        else:
            self.processes["primary"].send_signal({"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}[how])


@contextmanager
def running(program, folder, **options):
    with ExitStack() as stack:
        yield Servers(program, folder, stack, **options)


@pytest.fixture
def servers(redis_program, tmp_path):
    with running(redis_program, tmp_path) as servers:
        yield servers


@pytest.fixture(scope="module")
def shared(redis_program, tmp_path_factory):
    with running(redis_program, tmp_path_factory.mktemp("sentinel")) as servers:
        yield servers


def test_a_url_gives_each_side_its_own_login_and_both_the_tls_options():
    query = "sentinel_username=s&sentinel_password=b%26&ssl_check_hostname=no&client_name=n"
    url = SentinelUrl.parse(f"rediss+sentinel://me:a%2F@one,[::1]:5,two.example:6/my%20kv/3?{query}")
    assert (url.addresses, url.service) == ([("one", 26379), ("::1", 5), ("two.example", 6)], "my kv")
    assert url.options == {"username": "s", "password": "b&", "ssl": True, "ssl_check_hostname": False}
    assert url.primary_url("::2", 7) == "rediss://me:a%2F@[::2]:7/3?ssl_check_hostname=no&client_name=n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("/kv/2", "/other", r"has no service named other \(it has kv\)"),
        ("hunter%402", "hunter@3hunter", "does not answer .*refuses the login; set sentinel_password"),
        ("?sentinel_password=hunter%402", "", "refuses the login; set sentinel_password"),
        ("hunter%401", "hunter3", r"whose primary is 127\.0\.0\.1:\d+: invalid username-password"),
        ("/kv/2", "/kv/99", "DB index is out of range"),
        ("/kv/2", "", "malformed; write redis"),
        ("hunter%401", "hunter/hunter", "malformed"),
        (",", ",,", "malformed"),
        (",", "0000,", "malformed"),
        ("redis+", "", "malformed"),
    ],
)
def test_a_wrong_url_is_refused_with_its_cause_and_without_its_passwords(shared, old, new, message):
    with pytest.raises(SetupError, match=message) as refusal:
        check_redis(shared.url.replace(old, new), "c")
    assert ("hunter" in str(refusal.value), refusal.type) == (False, SetupError)


def test_the_check_tells_a_sentinel_from_a_primary_and_from_silence(shared):
    check_redis(shared.url, "c")
    with pytest.raises(SetupError, match="is not a Sentinel"):
        check_redis(f"redis+sentinel://127.0.0.1:{shared.ports['primary']}/kv?sentinel_password=hunter%401", "c")
    with pytest.raises(SetupError, match=r"it is a Sentinel; write redis\+sentinel://"):
        check_redis(f"redis://:hunter%402@127.0.0.1:{shared.ports['sentinel']}", "c")
    with pytest.raises(RedisUnreachableError, match="does not answer"):
        check_redis(shared.url.replace(f",127.0.0.1:{shared.ports['sentinel']}", ""), "c")


def test_tls_covers_the_sentinels_and_the_primary(redis_program, tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -out cert.pem"
    options = "-keyout key.pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([need_program("openssl"), *f"{request} {options}".split()], cwd=tmp_path, check=True)

    async def announce(url):
        registry = RedisRegistry(url, "c")
        await registry.announce(WORKER, IndexChange("w0", 1, [A], []))
        assert await registry.workers() == [WORKER]
        await registry.close()

    with running(redis_program, tmp_path, tls=True) as servers:
        with pytest.raises(SetupError, match="CERTIFICATE_VERIFY_FAILED"):
            check_redis(servers.url, "c")
        check_redis(trusting := f"{servers.url}&ssl_ca_certs={tmp_path / 'cert.pem'}", "c")
        asyncio.run(announce(trusting))
        assert list(servers.primary.info("keyspace")) == ["db2"]


@pytest.mark.parametrize(
    "how", ["killed", pytest.param("frozen", marks=pytest.mark.slow), pytest.param("demoted", marks=pytest.mark.slow)]
)
async def test_a_fail_over_to_a_replica_that_lags_costs_no_request(servers, start_cluster, reference, how):
    keys = {"limited": ["limited-key"], "free": ["free-key"]}
    cluster = await start_cluster("prefill", "decode", redis_url=servers.url, api_key=keys, routers=2)
    registry, second = cluster.registry, await cluster.add_router()
    for router in (cluster.router, second):
        router.dispatcher.tenants.use(TenantFile(tenants={"limited": {"tokens_per_minute": 300}}))
    free, limited = cluster.client_with("free-key"), cluster.client_with("limited-key")
    await limited.generate(prompt_of(2, "early"), max_tokens=1).result()
    await registry.store_response("owner", StoredResponse("early", b"early", []), 100, 60)
    await registry.sync_tier("t", None, {"early": (entry := SegmentEntry(1, 1))})

    await servers.cut_replica_off()
    await limited.generate(prompt_of(290, "missed"), max_tokens=1).result()
    cursor = (await registry.sync_tier("t", None, {"missed": entry})).cursor
    await cluster.index_catches_up()
    servers.fail(how)
    stored = asyncio.create_task(registry.responses("owner", ["early"]))

    async def answers_and_has_moved():
        prompt = prompt_of(20, "during")
        answer = await free.generate(prompt, max_tokens=4, **GREEDY).result()
        assert answer.choices[0].token_ids == reference.greedy(prompt, 4)
        await asyncio.sleep(0.1)
        return registry._client.moves and not (cluster.dispatcher.limiter.alone or second.dispatcher.limiter.alone)

    await eventually(answers_and_has_moved, 40)
    assert await stored == [b"early"]

    new = RedisRegistry(f"redis://:hunter%401@127.0.0.1:{servers.ports['replica']}/2", cluster.settings.cluster)

    async def has_every_prefix():
        indexes = [await new.index(worker.id) for worker in cluster.workers]
        return [index and set(index.stored) for index in indexes] == [w._announcer.blocks for w in cluster.workers]

    await eventually(has_every_prefix)
    await cluster.index_catches_up()
    await new.sync_tier("t", None, {"same number": entry})
    await new.close()
    changes = await registry.sync_tier("t", cursor, {})
    assert (changes.from_start, set(changes.segments)) == (True, {"early", "same number"})

    async def knows_what_was_missed():  # which only the first router can have told it, as it does every second
        return (await second.dispatcher.limiter.claim("group limited", Amount())).used.tokens > 50

    await eventually(knows_what_was_missed)
    with pytest.raises(KvbatonError, match="tokens_per_minute"):
        await cluster.client_with("limited-key", second).generate(prompt_of(290, "late"), max_tokens=1).result()
