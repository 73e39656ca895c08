"""Keys, certificates and policies that change under running routers. Only Ray's calls and its store are stand-ins."""

import asyncio
import os
import shutil
import ssl
import subprocess
import threading
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from kvbaton import AsyncClient, KvbatonError
from kvbaton.cluster.actors.router import RouterFiles
from kvbaton.cluster.control import files_in_force, reloader
from kvbaton.cluster.control.processes import Process
from kvbaton.cluster.credentials import read_credentials
from kvbaton.cluster.launch import rollout
from kvbaton.cluster.release import Release
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from tests.support.engines import GREEDY, prompt_of
from tests.support.programs import need_program
from tests.support.waiting import eventually

A, B, C = (f"kvb-{letter * 24}" for letter in "abc")
KEYS = f"{A} sales\n{B} legal\n"
POLICIES = "tenants: {sales: {weight: 2}}\n"


class Deployment:
    """One release's reloader, with the routers that it supervises."""

    def __init__(self, cluster, routers, host=None, **settings):
        self.events, self.routers, self._cluster = [], routers, cluster
        settings = Settings(cluster="test", **settings)
        credentials = read_credentials(settings, self.events.append)
        credentials = replace(credentials, host=host or credentials.host)
        self.release = Release(settings, credentials, SimpleNamespace(fingerprint=""), "code", on_gpus=False)
        self.restart()

    def restart(self):
        """As Ray does it: with the release as it was deployed."""
        self.reloader = reloader.Reloader(self.release, lambda: self.routers, self.events.append)

    async def add_router(self):
        tls = self.release.credentials.tls
        server = await self._cluster.add_router(tls=tls and replace(tls))
        files = RouterFiles(self.release, server)

        async def reload(**arguments):
            return files.reload(**arguments)

        actor = SimpleNamespace(reload=SimpleNamespace(remote=reload))
        facts = {"revision": files.reload(**self.reloader.in_force)}
        self.routers.append(Process(actor, facts, server.record.id, "router", "host", "version", 0))
        return server

    async def says(self, text):
        """Waits for an event with this text, and for the routers to be up to date."""
        await eventually(lambda: any(text in event for event in self.events))
        revision = self.reloader.in_force["revision"]
        await eventually(lambda: all(router.facts["revision"] == revision for router in self.routers))
        assert not [event for event in self.events if "kvb-" in event or "PRIVATE" in event]
        self.events.clear()


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The test's folder, which is its home and its working directory too."""
    (tmp_path / "keys").write_text(KEYS)
    (tmp_path / "tenants").write_text(POLICIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
async def cluster(start_cluster):
    return await start_cluster(api_key=A)


@pytest.fixture
async def deploy(cluster, files, monkeypatch):
    stored, routers = {}, []
    store = SimpleNamespace(_internal_kv_get=stored.get, _internal_kv_put=stored.__setitem__)
    monkeypatch.setattr(files_in_force, "internal_kv", store)
    monkeypatch.setattr(reloader, "_POLL_SECONDS", 0.01)
    async with AsyncExitStack() as stack:

        async def deploy(**settings):
            usual = {"api_key_file": "keys", "tenant_file": "~/tenants"}
            deployment = Deployment(cluster, routers, **usual | settings)
            await deployment.reloader.deploy()
            deployment.reloader.start()
            stack.push_async_callback(lambda: deployment.reloader.stop())
            return deployment

        yield deploy


async def admitted(router):
    """The keys that get in, which must be the same on both ports. None stands for no key."""
    found = set()
    async with httpx.AsyncClient(base_url=f"http://{router.record.http}", trust_env=False, verify=False) as http:
        for key in (A, B, C, None):
            reply = await http.get("/v1/models", headers={"x-api-key": key or ""})
            async with AsyncClient(router.record.grpc, api_key=key) as client:
                if reply.status_code == 200:
                    found.add(key)
                    await client.list_models()
                else:
                    with pytest.raises(KvbatonError, match="API key"):
                        await client.list_models()
    return found


def by_rename(path, content):
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


def by_link(path, content):
    """As Kubernetes updates a Secret: the file is a link through `..data`, and that link is swapped."""
    folder = path.parent / f"..{os.urandom(4).hex()}"
    folder.mkdir()
    (folder / path.name).write_bytes(content)
    for link, target in ((path.parent / "..data", folder), (path, Path("..data", path.name))):
        (path.parent / "link").symlink_to(target)
        (path.parent / "link").replace(link)


def keeping_its_time(path, content):
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


async def test_every_router_follows_the_key_file_however_it_is_saved(deploy, files, monkeypatch):
    by_link(files / "keys", KEYS.encode())
    deployment = await deploy()
    monkeypatch.chdir("/")  # the supervisor's is another
    routers = [await deployment.add_router() for _ in range(2)]
    for save, key, encoding in ((by_link, C, "utf-8"), (by_rename, B, "utf-16"), (keeping_its_time, C, "utf-16")):
        save(files / "keys", f"{A} sales\r\n{key} legal\r\n".encode(encoding))
        await deployment.says(f"Reloaded api_key_file {files}/keys: 1 added, 1 revoked, 2 in all")
        assert [await admitted(router) for router in routers] == [{A, key}] * 2
    assert await admitted(await deployment.add_router()) == {A, C}
    monkeypatch.chdir(files)
    assert (await deploy()).release.version("router") == deployment.release.version("router")


async def test_a_revoked_keys_open_stream_runs_to_its_end(cluster, deploy, files, reference):
    worker, deployment, prompt = await cluster.add_worker("decode"), await deploy(), prompt_of(20, "revoked")
    client = cluster.client_with(B, await deployment.add_router())
    worker.gate.allow(0)
    answer = asyncio.create_task(client.generate(prompt, max_tokens=5, **GREEDY).result())
    await eventually(lambda: worker.gate.waiting)
    (files / "keys").write_text(f"{A} sales")
    await deployment.says("1 revoked")
    with pytest.raises(KvbatonError, match="key is wrong"):  # on the same connection
        await client.generate(prompt).result()
    worker.gate.allow()
    assert (await answer).choices[0].token_ids == reference.greedy(prompt, 5)


async def test_a_bad_file_changes_nothing_and_is_a_problem_until_it_is_mended(deploy, files):
    deployment = await deploy()
    router = await deployment.add_router()
    for name, content, reason in (
        ("keys", None, "No such file"),
        ("keys", "", "holds no key"),
        ("keys", f"# {A}\n", "to revoke the last, put a new one in its place"),
        ("keys", KEYS[:40], "line 2"),
        ("keys", KEYS[:55], "looks half-written"),
        ("keys", "\0" * (17 << 20), "over the limit of 16 MiB"),
        ("tenants", None, "No such file"),
        ("tenants", "", "is empty"),
        ("tenants", POLICIES[:20], "YAML"),
        ("tenants", "tenants: {sales: {weight: 0}}", "weight"),
        ("tenants", KEYS, "has an API key in it"),
    ):
        path, good = files / name, (files / name).read_bytes()
        path.unlink() if content is None else by_rename(path, content.encode())
        await deployment.says(reason)
        (problem,) = deployment.reloader.problems
        assert (reason in problem, path.exists()) == (True, content is not None)
        assert (await admitted(router), router.dispatcher.tenants.policy("group sales").weight) == ({A, B}, 2)
        by_rename(path, good)
        await deployment.says("in order again")
        assert deployment.reloader.problems == []


async def test_policies_reload_and_a_tenant_with_no_key_is_warned_of(deploy, files):
    deployment = await deploy()
    tenants = (await deployment.add_router()).dispatcher.tenants
    by_rename(files / "tenants", b"default: {weight: 3}\ntenants: {sales: {concurrent_requests: 1}, lgeal: {}}")
    await deployment.says("tenant_file names 'lgeal', which no API key belongs to")
    assert (tenants.policy("group sales").weight, deployment.reloader.problems) == (3, [])
    at_start = []
    read_credentials(deployment.release.settings, at_start.append)
    assert at_start == ["Warning: tenant_file names 'lgeal', which no API key belongs to; is that a typo?"]
    by_rename(files / "tenants", b"tenants: {}")
    await deployment.says("0 named tenants")
    assert tenants.policy("group sales").concurrent_requests is None


async def test_no_restart_hand_back_or_late_message_brings_a_revoked_key_back(deploy, files):
    first = await deploy()
    old_router, late = await first.add_router(), first.reloader.in_force
    await first.reloader.stop()
    second = await deploy()
    by_rename(files / "keys", f"{A} sales".encode())
    await second.says("1 revoked")
    await second.reloader.stop()
    (files / "keys").unlink()  # so only the store knows
    await first.routers[0].actor.reload.remote(**late)
    for step in (lambda: None, first.restart):
        step()
        first.reloader.start()
        assert [await admitted(router) for router in (old_router, await first.add_router())] == [{A}] * 2
        await first.reloader.stop()


async def test_a_rollout_to_other_files_or_to_none_leaves_the_old_routers_their_keys(deploy, files):
    first = await deploy()
    router = await first.add_router()
    await first.reloader.stop()
    await deploy(api_key_file=None, tenant_file=None)
    second = await deploy(api_key_file="made")
    await second.says("Made an API key")
    assert await admitted(router) == {A, B}


async def test_a_file_that_the_head_lacks_is_said_not_to_reload_and_changes_with_a_deployment(cluster, deploy, files):
    first = await deploy()
    router = await first.add_router()
    await first.reloader.stop()
    (files / "keys").write_text(f"{C} sales")
    second = Deployment(cluster, first.routers, host="laptop", api_key_file="keys")
    (files / "keys").write_text(KEYS)  # the head's own
    await second.reloader.deploy()
    first.reloader.start()  # as after a hand-back
    await second.says(f"api_key_file {files}/keys will not reload")
    await asyncio.sleep(0.1)
    assert await admitted(router) == {C}
    by_rename(files / "keys", f"{C} sales".encode())
    await first.says("reloads from there")
    by_rename(files / "keys", f"{A} sales".encode())
    await first.says("1 added, 1 revoked")


async def test_a_check_or_a_rollout_makes_no_key_in_place_of_a_deleted_file(deploy, files, monkeypatch):
    settings = (await deploy()).release.settings
    (files / "keys").unlink()
    monkeypatch.setattr(rollout.ray.util, "list_named_actors", lambda: ["supervisor-1"])
    checked = read_credentials(settings, print, make_key=False)
    assert (checked.has_key_file, len(checked.api_keys.keys() - {A, B})) == (False, 1)  # so still closed
    with pytest.raises(SetupError, match="is missing, and the running cluster has its keys"):
        rollout.with_new_key_file(settings, print)
    assert not (files / "keys").exists()


async def test_a_disk_or_a_router_that_hangs_is_a_problem_and_holds_up_no_other(deploy, files, monkeypatch):
    deployment, disk, read = await deploy(), threading.Event(), reloader._bytes_or_fault
    _, router = await deployment.add_router(), await deployment.add_router()
    deployment.routers[0].actor.reload.remote = lambda **_: asyncio.Future()
    for name in ("_READ_SECONDS", "_SEND_SECONDS"):
        monkeypatch.setattr(reloader, name, 0.2)
    monkeypatch.setattr(reloader, "_bytes_or_fault", lambda path: (path.name == "keys" or disk.wait()) and read(path))
    try:
        by_rename(files / "keys", C.encode())
        await eventually(lambda: "it does not answer" in str(deployment.reloader.problems))
        await eventually(lambda: "tenants has taken over 0.2 s" in str(deployment.reloader.problems))
        assert await admitted(router) == {C}
    finally:
        disk.set()


def make_pair(name, kind, days=1):
    """Writes NAME.crt, for 127.0.0.1, and NAME.key."""
    Path("names").write_text("subjectAltName=IP:127.0.0.1")
    for command in (
        f"req -new -newkey {kind} -nodes -subj /CN={name} -keyout {name}.key -out request",
        f"x509 -req -in request -signkey {name}.key -days {days} -extfile names -out {name}.crt",
    ):
        subprocess.run([need_program("openssl"), *command.split()], check=True, capture_output=True)


async def shows(router, name):
    """Whether new connections get this certificate, which must be so on both ports or on neither."""
    trust = ssl.create_default_context(cafile=f"{name}.crt")
    async with (
        httpx.AsyncClient(verify=trust, trust_env=False) as http,
        AsyncClient(router.record.grpc, api_key=A, tls=f"{name}.crt") as client,
    ):
        calls = http.get(f"https://{router.record.http}/health"), client.list_models()
        (worked,) = {not isinstance(each, Exception) for each in await asyncio.gather(*calls, return_exceptions=True)}
        return worked


async def test_both_ports_change_certificates_once_the_pair_is_whole_and_keep_their_connections(deploy, files):
    curve = "ec -pkeyopt ec_paramgen_curve:P-256"
    for pair in (("old", curve), ("new", "rsa:2048"), ("expired", curve, -1)):
        make_pair(*pair)

    def install(*names):
        for name in names:
            shutil.copy(name, f"live{Path(name).suffix}")

    install("old.crt", "old.key")
    deployment = await deploy(tls_cert="live.crt", tls_key="live.key")
    router = await deployment.add_router()
    async with AsyncClient(router.record.grpc, api_key=A, tls="old.crt") as connected:
        await connected.list_models()
        for names, reason in ((["expired.crt", "expired.key"], "has expired"), (["new.crt"], "they do not match")):
            install(*names)
            await deployment.says(reason)
            assert await shows(router, "old")
        install("new.key")
        await deployment.says("new connections get the new certificate")
        assert (await shows(router, "new"), deployment.reloader.problems) == (True, [])
        await connected.list_models()
    assert not await shows(router, "old")


async def test_deploying_again_revokes_a_key_although_the_head_cannot_read_the_file(deploy, cluster, files):
    await (await deploy()).reloader.stop()
    (files / "keys").write_text(f"{A} sales\n")
    again = Deployment(cluster, [], api_key_file="keys")
    (files / "keys").unlink()
    await again.reloader.deploy()
    again.reloader.start()
    assert await admitted(await again.add_router()) == {A}
    await again.reloader.stop()


async def test_a_router_that_cannot_reload_is_a_problem_once_a_file_changes(deploy, files):
    deployment = await deploy()
    deployment.routers.append(Process(None, {}, "r0", "router", "host", "version", 0))
    (files / "keys").write_text(f"{A} sales\n")
    (problem,) = await eventually(lambda: deployment.reloader.problems)
    assert "has its old keys until it is replaced" in problem


async def test_a_file_goes_on_reloading_after_any_error_and_no_warning_has_a_key(deploy, files, monkeypatch):
    deployment = await deploy()
    (files / "tenants").write_text("version: 2026-02-30\n")
    await deployment.says("is not YAML")
    with monkeypatch.context() as patched:
        patched.setattr(reloader.AccessFile, "describe_change", lambda *_: 1 / 0)
        (files / "tenants").write_text(f"tenants: {{{C}: {{weight: 2}}}}\n")
        await deployment.says("ZeroDivisionError")
    await eventually(lambda: any("names 'kvb-cccc...'" in event for event in deployment.events))
    assert not deployment.reloader.problems
