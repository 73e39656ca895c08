"""Who may be the head, and what a new one takes over. `tests/deploy/test_head_loss.py` runs it all on hosts."""

import itertools
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

from kvbaton.cluster.host import __main__ as steps
from kvbaton.cluster.host import head_files, membership, store
from kvbaton.cluster.host.membership import Membership
from kvbaton.cluster.redis_server import connect
from kvbaton_core.decisions.calibration import SUFFIX
from kvbaton_core.errors import SetupError
from tests.support.waiting import soon

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses several loopback addresses")
HOSTS = ["127.0.7.1", "127.0.7.2", "127.0.7.3"]
HEAD = Membership(HOSTS[0], HOSTS[0], 6380, HOSTS, term=5)


@pytest.fixture
def use_host(tmp_path, monkeypatch):
    """Makes the test act on the host with this address."""

    def use(address):
        root = tmp_path / address / ".kvbaton"
        (root / "src").mkdir(parents=True, exist_ok=True)
        (root / "state").mkdir(exist_ok=True)
        monkeypatch.setenv("HOME", str(root.parent))
        monkeypatch.setattr(head_files, "ROOT", root)
        monkeypatch.setattr(membership, "_FILE", root / "state/membership.json")
        monkeypatch.setattr(membership, "_LEFT_FILE", root / "left.json")
        for module in (membership, store, steps):
            monkeypatch.setattr(module, "FOLDER", root / "state")
        return root

    monkeypatch.setenv("RAY_AUTH_TOKEN", "the secret")
    monkeypatch.setattr(steps, "LEASE_SECONDS", -1)
    return use


@pytest.mark.parametrize("count", range(3, 8))
def test_no_new_head_is_allowed_while_the_old_could_keep_its_replicas(count):
    hosts = [f"10.0.0.{number}" for number in range(count)]
    old, allowed = Membership(hosts[0], hosts[0], 6380, hosts), set()
    for size in range(1, count):
        for listed in itertools.combinations(hosts[1:], size):
            if count - 1 - size >= old.replicas_needed:
                with pytest.raises(SetupError, match=r"leaves out 10\.0\.0\.0, .* `ray down`"):
                    old.check_successor(list(listed))
            else:
                old.check_successor(list(listed))
                allowed.add(size)
    assert min(allowed) == count // 2 + 1


def test_of_two_hosts_either_can_be_the_head():
    old = replace(HEAD, hosts=HOSTS[:2])
    old.check_successor(HOSTS[1:2])
    assert old.replicas_needed == 0


def test_an_earlier_heads_autoscaler_cannot_take_a_host_back(use_host):
    use_host(HOSTS[1])
    assert steps.follow(named := Membership(HOSTS[1], HOSTS[2], 6380, HOSTS[1:]))
    assert not steps.follow(Membership(HOSTS[1], HOSTS[2], 6380))
    with pytest.raises(SetupError, match=f"head is {HOSTS[2]}, and not {HOSTS[0]}"):
        steps.follow(Membership(HOSTS[1], HOSTS[0], 6380))
    assert Membership.load() == named


def test_a_new_head_takes_the_freshest_copy_and_the_files(use_host, redis_program, capsys):
    with ExitStack() as running:
        servers = []
        for address in HOSTS:
            use_host(address)
            servers.append(running.enter_context(store.server(replace(HEAD, address=address))))
        with connect(servers[0].url) as primary:
            soon(lambda: primary.info()["connected_slaves"] == 2)
            soon(lambda: store.beat(primary, HEAD, {"~/keys": b"old"}) and primary.wait(2, 1000) == 2)
            servers[2].__exit__()  # it misses the rest
            primary.hset("ray's", "actor", "alive")
            assert store.beat(primary, HEAD, {"~/keys": b"new", "tls/key.pem": b"key"}) == 1
        servers[0].__exit__()

        home = use_host(HOSTS[2]).parent
        (home / "keys").write_text("revoked")
        replace(HEAD, address=HOSTS[2]).save()
        assert steps.restore_files(HOSTS[1:])
        assert [(home / name).read_text() for name in ("keys", "keys.old", "tls/key.pem")] == ["new", "revoked", "key"]
        assert ((home / "tls/key.pem").stat().st_mode & 0o077, "keys.old" in capsys.readouterr().out) == (0, True)

        steps.lead(Membership(HOSTS[2], HOSTS[2], 6380, HOSTS[1:]), adopt=True)
        with store.server(new := Membership.load()) as server, connect(server.url) as primary:
            assert primary.hget("ray's", "actor") == b"alive"
            store.beat(primary, new, None)
            assert store.copies(list(map(store.url_of, HOSTS)))[0].head == new


def test_hosts_with_another_secret_or_another_ray_are_not_adopted(use_host, redis_program, monkeypatch):
    use_host(HOSTS[0])
    with store.server(HEAD) as server, connect(server.url) as primary:
        store.beat(primary, replace(HEAD, hosts=HOSTS[:1]), {})
        assert steps.restore_files(HOSTS)
        with monkeypatch.context() as patch:
            patch.setenv("RAY_AUTH_TOKEN", "another")
            assert not steps.restore_files(HOSTS)
        monkeypatch.setattr(store, "runtime", lambda: "Ray 9")
        assert not steps.restore_files(HOSTS)


def test_a_host_that_ray_down_missed_brings_back_neither_its_cluster_nor_its_keys(use_host, redis_program):
    use_host(HOSTS[0])
    with store.server(HEAD) as server, connect(server.url) as stray:
        store.beat(stray, HEAD, {"~/keys": b"revoked", "~/tenants": b"the last copy"})
        home = use_host(HOSTS[1]).parent
        (home / "keys").write_text("new")
        assert not steps.restore_files(HOSTS)  # one copy of three
        assert [(home / name).read_text() for name in ("keys", "tenants")] == ["new", "the last copy"]

        store.beat(stray, of_two := replace(HEAD, hosts=HOSTS[:2]), None)
        (home / ".kvbaton/left.json").write_text(of_two.as_json())
        assert (steps.restore_files(HOSTS), (home / "keys").read_text()) == (False, "new")


@pytest.mark.parametrize(("names", "cause"), [("::1", "has no IPv4 address"), ("127.0.1.1,10.0.0.2", "means loopback")])
def test_a_host_that_the_others_could_not_reach_is_refused(monkeypatch, names, cause):
    monkeypatch.setattr(sys, "argv", ["host", "restore-files", "--hosts", names])
    with pytest.raises(SetupError, match=cause):
        steps.main()


def test_files_are_still_copied_under_settings_of_a_later_release(use_host):
    root = use_host(HOSTS[0])
    (root / "src/settings.yaml").write_text("calibrations: [~/fitted]")
    (root.parent / "fitted").mkdir()
    (calibration := root.parent / "fitted" / f"urgent{SUFFIX}").write_text("before")
    files = head_files.read_files({})
    (root / "src/settings.yaml").write_text("not_known_yet: 1")
    calibration.write_text("after")
    assert head_files.read_files(files) == {f"~/fitted/urgent{SUFFIX}": b"after"}


def test_a_file_that_goes_missing_on_the_head_is_kept_for_the_next(use_host):
    root = use_host(HOSTS[0])
    (root / "src/settings.yaml").write_text("{api_key_file: ~/keys, token_source: 'file: token', tls_cert: ~/none}")
    for name in ("keys", "token"):
        (root.parent / name).write_text(name)
    files = head_files.read_files({"~/of-earlier-settings": b""})
    (root.parent / "keys").unlink()
    assert files == head_files.read_files(files) == {"~/keys": b"keys", "token": b"token"}
