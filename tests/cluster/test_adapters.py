"""How the supervisor keeps adapters on its workers. The files and their checks are real, and the engines are not."""

import asyncio
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from kvbaton.cluster.actors.worker import WorkerActor
from kvbaton.cluster.control import adapters
from kvbaton.cluster.control.lora_setting import read_lora_setting
from kvbaton.cluster.hub import ModelSource
from kvbaton.cluster.launch.check import check_settings
from kvbaton.cluster.supervisor import Supervisor
from kvbaton.worker.adapters import WorkerAdapters
from kvbaton_core.adapters import CONFIG_FILE, Adapter
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from kvbaton_core.tasks import within
from tests.cluster import fake_ray
from tests.cluster.test_assignment import release
from tests.support.adapters import save_adapter
from tests.support.models import save_tiny_model
from tests.support.waiting import eventually

SECONDS = 20


class Member(fake_ray.Member, WorkerActor):
    """A worker with the real actor's methods for adapters, or a router."""

    def __init__(self, cluster, identity):
        super().__init__(cluster, identity)
        self.in_engine, self._server = set(), SimpleNamespace(record=SimpleNamespace(adapters={}))
        folder = cluster.folder / identity["id"]
        self._adapters = WorkerAdapters(self, vars(self._server.record).update, cluster.checkpoint, folder)

    async def start(self, *arguments):
        if self.facts["kind"] in ("prefill", "decode") and arguments[-1]:
            await self._load_first(arguments[-1])
        self.first_names = set(self.names)
        await super().start(*arguments)

    @property
    def names(self):
        return self._server.record.adapters

    async def add_adapter(self, adapter):
        await self._cluster.before_load(self)
        self.in_engine.add(adapter.hash)

    async def remove_adapter(self, adapter_hash):
        self.in_engine.remove(adapter_hash)

    def reach_adapter(self, model_id, name, adapter):
        pass

    def adapters_in_use(self, model_id):
        """Counts a name that a worker announces, as a router does."""
        self._cluster.times_asked += 1
        own = [worker for worker in self._cluster.workers if worker.facts["model_id"] == model_id]
        return self._cluster.open_answers + [each for worker in own for each in worker.names.values()]


class Cluster(fake_ray.FakeRay):
    def __init__(self, monkeypatch, model, folder):
        super().__init__(monkeypatch)
        self.in_use = {"", "second"}
        self.model, self.checkpoint, self.folder = model, Checkpoint.open(model), folder
        self.supervisors, self.open_answers, self.times_asked, self.failing = [], [], 0, lambda worker: False
        monkeypatch.setattr(fake_ray, "Member", Member)
        monkeypatch.setattr(adapters, "_POLL_SECONDS", 0.01)
        monkeypatch.setattr(adapters, "adapters_folder", lambda _: folder)
        monkeypatch.setattr(adapters, "_myself", lambda: fake_ray.Handle(self.supervisor))

    @property
    def supervisor(self):
        return next(each for each in reversed(self.supervisors) if each._in_charge)

    @property
    def workers(self):
        return self.members("ready")

    @property
    def copies(self):
        """The hashes of which the head or a live worker has files."""
        folders = [self.folder / "head", *(worker._adapters.copies.path for worker in self.workers)]
        return {path.name for folder in folders for path in folder.glob("*")}

    async def before_load(self, worker):
        if self.failing(worker):
            raise SetupError("no memory")

    def model_with(self, settings=None, model_id="", **folders):
        lora, source = [f"{name}={folder}" for name, folder in folders.items()], ModelSource(str(self.model))
        values = {"model": model_id or "base", "lora": lora, "vllm_args": {"enable_lora": True}} | (settings or {})
        made = release(release(**values).settings.with_model_id(model_id))
        sources = read_lora_setting(made.settings, source, print)
        return replace(made, model=replace(made.model, source=source), adapters=sources)

    async def roll_out(self, settings=None, others=(), **folders):
        self._release = replace(self.model_with(settings, **folders), others=others)
        self._name = f"supervisor-{len(self.supervisors)}"
        await within(self._new_supervisor().take_over({}, {}), SECONDS)

    async def restart_supervisor(self, losing=()):
        await self.supervisor.pause()
        for worker in losing:
            self.crash(worker)
        await within(self._new_supervisor()._recovery, SECONDS)

    def _new_supervisor(self):
        self.supervisors.append(supervisor := Supervisor(self._name, self._release, None))
        self.named[self._name] = fake_ray.Handle(supervisor)
        return supervisor

    async def add(self, name, folder, model_id=""):
        await within(self.supervisor.add_adapter(model_id, name, str(folder)), SECONDS)

    def remove(self, name):
        return asyncio.create_task(within(self.supervisor.remove_adapter(name), SECONDS))

    async def replace_worker(self):
        before = self.workers
        self.crash(before[0])
        return await eventually(lambda: next((worker for worker in self.workers if worker not in before), None))

    async def serves(self, **hashes):
        """Checks that both workers come to have these adapters, and that nothing is left of any other."""
        expected = [(hashes, set(hashes.values()))] * 2
        await eventually(lambda: [(worker.names, worker.in_engine) for worker in self.workers] == expected)
        await eventually(lambda: self.copies == set(hashes.values()))
        counts = {name: (adapter_hash, 2, 2) for name, adapter_hash in hashes.items()}
        await eventually(
            lambda: (
                {name: (it["hash"], it["workers"], it["of"]) for name, it in self.report["adapters"].items()} == counts
            )
        )


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def hashes(folders):
    return [Adapter.open("", folder).hash for folder in folders]


@pytest.fixture
async def cluster(monkeypatch, tiny_model, tmp_path, caplog):
    cluster = Cluster(monkeypatch, tiny_model, tmp_path / "copies")
    yield cluster
    for supervisor in cluster.supervisors:
        await supervisor.pause()
    for handle in list(cluster.named.values()):
        cluster.kill(handle)
    errors = [record for record in caplog.get_records("call") if record.levelname == "ERROR"]
    assert [record.message for record in errors if record.name.startswith("kvbaton")] == []


async def test_a_rollout_undoes_the_command_only_for_the_names_that_it_changes(cluster, folders, hashes):
    await cluster.roll_out(a=folders[0], b=folders[1])
    workers = cluster.workers
    assert [worker.first_names for worker in workers] == [{"a", "b"}] * 2
    await cluster.add("c", folders[2])
    await cluster.remove("a")
    await cluster.roll_out(a=folders[0], b=folders[1])
    await cluster.serves(b=hashes[1], c=hashes[2])
    await cluster.roll_out(a=folders[2], d=folders[0])
    await cluster.serves(a=hashes[2], c=hashes[2], d=hashes[0])
    await cluster.remove("c")  # which has the same weights as another
    await cluster.serves(a=hashes[2], d=hashes[0])
    assert cluster.workers == workers


async def test_an_adapter_stays_loaded_while_a_router_has_a_request_for_it(cluster, folders, hashes):
    await cluster.roll_out(a=folders[0])
    cluster.open_answers = hashes[:2]
    await cluster.add("a", folders[1])
    assert [worker.names for worker in cluster.workers] == [{"a": hashes[1]}] * 2
    removing = cluster.remove("a")
    await eventually(lambda: not any(worker.names for worker in cluster.workers))
    asked = cluster.times_asked
    await eventually(lambda: cluster.times_asked > asked + 2)
    for worker in cluster.workers:
        assert set(worker._server.record.retired_adapters) == worker.in_engine == set(hashes[:2])
    assert not removing.done()
    await cluster.add("b", folders[2])  # which does not wait for it
    cluster.open_answers = []
    await removing
    await cluster.serves(b=hashes[2])


@pytest.mark.parametrize("fault", ["refuses", "dies"])
async def test_an_add_that_fails_on_one_worker_leaves_nothing(cluster, folders, hashes, fault):
    await cluster.roll_out(a=folders[0])
    unlucky = cluster.workers[1]
    cluster.failing = lambda worker: worker is unlucky and (fault == "refuses" or cluster.crash(worker))
    cause = ", the adapter a is refused: no memory" if fault == "refuses" else " was lost while it loaded the adapter a"
    with pytest.raises(SetupError, match=f"worker {unlucky.facts['id']}{cause}"):
        await cluster.add("a", folders[1])
    await cluster.serves(a=hashes[0])


async def test_a_rollout_that_fails_leaves_the_adapters_as_they_were(cluster, folders, hashes):
    await cluster.roll_out(a=folders[0])
    workers = cluster.workers
    kept, new = (lambda worker: worker is workers[1]), (lambda worker: worker not in workers)
    for settings, cluster.failing in (({}, kept), ({"block_size": 32}, new)):
        with pytest.raises(SetupError, match=r"is refused: no memory.*back on the earlier release"):
            await cluster.roll_out(settings, b=folders[1])
        await cluster.serves(a=hashes[0])
    assert cluster.workers == workers


async def test_later_workers_get_the_files_as_they_were_added_even_from_a_new_head(cluster, folders, hashes, tmp_path):
    await cluster.roll_out()
    await cluster.add("a", edited := shutil.copytree(folders[0], tmp_path / "edited"))
    shutil.copytree(folders[1], edited, dirs_exist_ok=True)
    assert (await cluster.replace_worker()).first_names == {"a"}
    for loses_files, restarts in ((False, True), (True, True), (True, False)):
        if loses_files:
            shutil.rmtree(cluster.folder / "head")
        if restarts:
            await cluster.restart_supervisor()
        assert (await cluster.replace_worker()).first_names == {"a"}
        await cluster.serves(a=hashes[0])


async def test_a_replacement_that_cannot_load_an_adapter_serves_the_rest_and_tries_again(cluster, folders, hashes):
    await cluster.roll_out(a=folders[0])
    cluster.failing = lambda worker: True
    assert (await cluster.replace_worker()).names == {}
    await eventually(lambda: any("the adapter a is refused: no memory" in each for each in cluster.report["problems"]))
    assert cluster.report["adapters"]["a"]["workers"] == 1
    cluster.failing = lambda worker: False
    await cluster.serves(a=hashes[0])
    await eventually(lambda: not cluster.report["problems"])


async def test_an_adapter_that_one_worker_lacks_stops_no_rollout_of_other_settings(cluster, folders, hashes):
    await cluster.roll_out(a=folders[0])
    cluster.failing = lambda worker: True
    await cluster.replace_worker()
    await cluster.roll_out({"ttft": 9}, a=folders[0])
    with pytest.raises(SetupError, match=r"is refused: no memory; the cluster is back on the earlier release"):
        await cluster.roll_out({"block_size": 32}, a=folders[0])
    cluster.failing = lambda worker: False
    await cluster.serves(a=hashes[0])


async def test_a_new_head_without_the_files_serves_the_model_and_shows_no_path(cluster, folders, hashes, tmp_path):
    await cluster.roll_out(a=(folder := shutil.copytree(folders[0], tmp_path / "private")))
    for lost in (folder, cluster.folder / "head"):
        shutil.rmtree(lost)
    await cluster.restart_supervisor(losing=cluster.workers)
    assert [worker.names for worker in cluster.workers] == [{}] * 2
    await eventually(lambda: f"cannot read {CONFIG_FILE}" in str(cluster.report["problems"]))
    assert str(folder) not in str([cluster.report["problems"], cluster.supervisor.entries])
    shutil.copytree(folders[0], folder)
    await cluster.serves(a=hashes[0])


async def test_each_model_has_its_own_adapters_even_of_the_same_weights(cluster, folders, hashes):
    await cluster.roll_out(others=(cluster.model_with(model_id="second", b=folders[0]),), a=folders[0])
    await cluster.add("c", folders[1], "second")
    await cluster.remove("a")
    assert sorted((it.facts["model_id"], sorted(it.names), len(it.in_engine)) for it in cluster.workers) == [
        *[("", [], 0)] * 2,
        *[("second", ["b", "c"], 2)] * 2,
    ]
    await cluster.roll_out()
    await cluster.serves()


async def test_an_idle_model_takes_an_adapter_and_its_workers_wake_with_it(cluster, folders, hashes):
    await cluster.roll_out({"idle_seconds": 0.01}, a=folders[0])
    cluster.in_use = set()
    await eventually(lambda: not cluster.workers)
    await cluster.add("b", folders[1])
    await cluster.remove("a")
    assert not cluster.workers
    cluster.in_use = {""}
    await cluster.serves(b=hashes[1])
    assert [worker.first_names for worker in cluster.workers] == [{"b"}] * 2


async def test_a_model_that_can_run_no_adapter_is_refused_before_any_worker_is_asked(cluster, folders, hashes):
    await cluster.roll_out({"vllm_args": {}})
    with pytest.raises(SetupError, match="the adapter a is refused: vLLM runs without LoRA"):
        await cluster.add("a", folders[0])
    await cluster.roll_out({"vllm_args": {}}, b=folders[1])
    await cluster.add("a", folders[0])
    workers = cluster.workers
    for settings, cause in (({"vllm_args": {}}, "vLLM runs without LoRA"), ({"task": "embed"}, "an embedding model")):
        with pytest.raises(SetupError, match=f"the adapter a is refused: .*{cause}.*back on the earlier release"):
            await cluster.roll_out(settings)
    assert cluster.workers == workers


async def test_a_cluster_without_adapters_needs_none_of_the_methods_that_an_earlier_release_lacks(cluster, monkeypatch):
    for method in ("reach_adapter", "adapters_in_use"):
        monkeypatch.delattr(Member, method)
    for method in ("load_adapter", "announce_adapters"):
        monkeypatch.delattr(WorkerActor, method)
    await cluster.roll_out()
    await cluster.roll_out({"block_size": 32})
    await cluster.replace_worker()
    await eventually(lambda: not cluster.report["problems"])
    assert not (cluster.folder.exists() or "adapters" in str(list(cluster.stored)))


async def test_a_worker_that_stops_removes_its_copies(cluster, folders):
    await cluster.roll_out(a=folders[0])
    worker = cluster.workers[0]
    worker._server.drain = worker._server.stop = AsyncMock()
    assert worker._adapters.copies.has(worker.names["a"])
    await worker.drain_and_stop(0)
    assert not any(worker._adapters.copies.path.iterdir())


async def test_bad_names_and_folders_are_refused(cluster, folders, hashes, tmp_path):
    await cluster.roll_out()
    await cluster.add("sql", folders[0])
    for name, folder, cause in (
        ("Base:latest", folders[1], "its name is taken by the model base"),
        ("SQL", folders[1], "its name is taken by the adapter sql"),
        ("../up", folders[1], "an adapter's name should be 1 to 128"),
        ("a" * 129, folders[1], "an adapter's name should be 1 to 128"),
        ("new", tmp_path, f"the adapter new is refused: .* has no {CONFIG_FILE}"),
    ):
        with pytest.raises(SetupError, match=cause):
            await cluster.add(name, folder)
    with pytest.raises(SetupError, match="there is no adapter 'other'; the adapters are sql"):
        await cluster.remove("other")
    with pytest.raises(SetupError, match="the adapter sql is refused: its name is taken by the model sql"):
        await cluster.roll_out({"served_model_name": ["sql"]})
    await cluster.serves(sql=hashes[0])


def test_serve_check_reads_the_adapters(tiny_model, folders, tmp_path, capsys):
    def check(*entries):
        check_settings(Settings(model=str(tiny_model), engine="builtin", lora=list(entries)), print)

    check(f"a={folders[0]}", f"b={folders[1]}")
    assert "The settings are in order" in capsys.readouterr().out
    wider = save_adapter(tmp_path / "wider", save_tiny_model(tmp_path / "model", intermediate_size=128))
    for entries, cause in (
        ([f"a={wider}"], "the adapter a is refused: it is for a .* of shape"),
        ([f"a={folders[0]}", f"a={folders[1]}"], "its name is taken by the adapter a"),
        ([str(folders[0])], "an adapter should be given as NAME=PATH"),
    ):
        with pytest.raises(SetupError, match=cause):
            check(*entries)
