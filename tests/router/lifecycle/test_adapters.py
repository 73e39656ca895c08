"""Which workers and weights an adapter's requests get, as workers come and go and the adapter changes."""

import asyncio
from types import SimpleNamespace

import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from kvbaton.calls import generate_request
from kvbaton_core.adapters import Adapter
from tests.router.scheduling.test_auto import measured_cluster
from tests.support.adapters import AdaptedReference, save_adapter
from tests.support.engines import GREEDY, B, prompt_of
from tests.support.resuming import after, chunks_from
from tests.support.tiers import replace_workers, saved
from tests.support.waiting import eventually

PROMPT, LENGTH = prompt_of(3 * B + 1, "adapters"), 10


@pytest.fixture(scope="module")
def versions(tiny_model, tmp_path_factory):
    """Two adapters for one name, each with the tokens that PEFT gives."""
    folders = [save_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, seed) for seed in range(2)]
    return [
        SimpleNamespace(
            adapter=Adapter.open("legal", folder), tokens=AdaptedReference(tiny_model, folder).greedy(PROMPT, LENGTH)
        )
        for folder in folders
    ]


async def announce(cluster, workers, version=None, retired=None):
    """Has the workers name one version, or none, and waits until the router has read that."""
    names = {"legal": version.adapter.hash} if version else {}
    for worker in workers:
        for each in filter(None, (version, retired)):
            if each.adapter.hash not in worker.loop.engine.adapters:
                await worker.loop.add_adapter(each.adapter)
        worker.amend(adapters=names, retired_adapters=(retired.adapter.hash,) if retired else ())
    known = cluster.dispatcher.mirror.workers
    await eventually(lambda: all(known[each.id].record.adapters == names for each in workers))


def ask(cluster, model="legal"):
    return cluster.client.generate(PROMPT, model=model, max_tokens=LENGTH, **GREEDY)


async def begun(cluster, worker):
    """Returns a stream that has had tokens, and that this worker holds up."""
    worker.gate.allow(3)
    stream = ask(cluster)
    await anext(stream)
    await eventually(lambda: worker.gate.waiting)
    return stream


async def refusal(work):
    with pytest.raises(KvbatonError) as caught:
        await work
    return caught.value.code, caught.value.reason


async def test_an_access_line_names_the_adapter_and_its_model(start_cluster, versions, caplog):
    caplog.set_level("INFO", "kvbaton.access")
    cluster = await start_cluster("decode")
    await announce(cluster, cluster.workers, versions[0])
    await ask(cluster, "Legal:latest").result()
    await eventually(lambda: any(record.name == "kvbaton.access" for record in caplog.records))
    (line,) = [record.fields for record in caplog.records if record.name == "kvbaton.access"]
    assert (line["model"], line["adapter"]) == ("tiny", "legal")


async def test_only_workers_that_announce_an_adapter_run_it_and_no_kv_is_shared(start_cluster, versions, reference):
    cluster, first = await start_cluster("prefill", "prefill", "decode", "decode"), versions[0]
    _, prefill, _, decode = cluster.workers
    await announce(cluster, [prefill, decode], first)
    answer = await ask(cluster, "Legal:latest").result()
    assert (answer.choices[0].token_ids, answer.timings.recomputed_n) == (first.tokens, 0)
    assert (answer.timings.prefill_worker, answer.timings.decode_worker) == (prefill.id, decode.id)

    await cluster.index_catches_up()
    cluster.dispatcher.model.directory.pinned_workers = frozenset({prefill.id, decode.id})
    base, again = await ask(cluster, "tiny").result(), await ask(cluster).result()
    assert base.choices[0].token_ids == reference.greedy(PROMPT, LENGTH) != first.tokens
    assert (base.usage.cached_tokens, again.usage.cached_tokens) == (0, 3 * B)

    cluster.dispatcher.model.directory.pinned_workers = frozenset()
    stream = await begun(cluster, decode)
    await decode.stop()
    moved = await stream.result()
    assert (moved.choices[0].token_ids, moved.timings.decode_worker) == (first.tokens, prefill.id)


async def test_an_open_answer_keeps_its_weights_when_the_adapter_is_replaced(start_cluster, versions):
    cluster, (old, new) = await start_cluster("prefill", "decode"), versions
    prefill, decode = cluster.workers
    await announce(cluster, cluster.workers, old)
    request = generate_request(PROMPT, "legal", GREEDY | {"max_tokens": LENGTH})
    resumed = after((await chunks_from(cluster.router, request))[:2], request)
    rest = await chunks_from(cluster.router, resumed)
    assert [token for chunk in rest for token in chunk.token_ids] == old.tokens[2:]

    stream = await begun(cluster, decode)
    await announce(cluster, [prefill], new, retired=old)  # the other worker still has the name for the old one
    assert cluster.dispatcher.adapters_in_use() == {old.adapter.hash, new.adapter.hash}
    assert (await ask(cluster).result()).choices[0].token_ids == new.tokens
    await decode.stop()
    assert (await stream.result()).choices[0].token_ids == old.tokens
    assert await refusal(chunks_from(cluster.router, resumed)) == (StatusCode.FAILED_PRECONDITION, "MODEL_CHANGED")
    await eventually(lambda: cluster.dispatcher.adapters_in_use() == {new.adapter.hash})


async def test_a_removed_adapter_is_an_error_and_never_the_base_model(start_cluster, versions):
    cluster = await start_cluster("prefill", "decode")
    _, decode = cluster.workers
    await announce(cluster, cluster.workers, versions[0])
    stream = await begun(cluster, decode)
    decode.amend(page_count=1)  # so that the next one queues
    await eventually(lambda: cluster.dispatcher.mirror.workers[decode.id].record.page_count == 1)
    queued = asyncio.create_task(ask(cluster).result())
    await eventually(lambda: cluster.dispatcher.model.queue.waiting)

    await announce(cluster, cluster.workers[::-1], retired=versions[0])
    assert await refusal(ask(cluster).result()) == (StatusCode.NOT_FOUND, "MODEL_NOT_FOUND")
    assert not queued.done()
    decode.amend(retired_adapters=())
    await eventually(queued.done)  # it ends on the prefill worker, which still runs the adapter
    assert queued.result().choices[0].token_ids == versions[0].tokens

    cluster.workers[0].amend(retired_adapters=())
    await eventually(
        lambda: not any(each.record.retired_adapters for each in cluster.dispatcher.mirror.workers.values())
    )
    await decode.stop()
    assert await refusal(stream.result()) == (StatusCode.FAILED_PRECONDITION, "ADAPTER_CHANGED")


async def test_an_adapter_outlives_its_only_worker(start_cluster, versions):
    cluster, first = await start_cluster("decode"), versions[0]
    (worker,), directory = cluster.workers, cluster.dispatcher.model.directory
    await announce(cluster, [worker], first)
    stream = await begun(cluster, worker)
    await worker.stop()
    await cluster.registry.withdraw(worker.id)
    await eventually(lambda: not directory.workers)
    assert await refusal(ask(cluster).result()) == (StatusCode.UNAVAILABLE, "NOT_READY")

    directory.adapters.expect({"legal": first.adapter.hash})  # the supervisor's word covers a worker that lacks it
    replacement = await cluster.add_worker("decode")
    assert await refusal(ask(cluster).result()) == (StatusCode.UNAVAILABLE, "NOT_READY")
    await announce(cluster, [replacement], first)
    assert (await stream.result()).choices[0].token_ids == first.tokens


async def test_a_queued_request_whose_adapter_has_no_worker_holds_up_no_other(start_cluster, versions):
    cluster, first = await start_cluster("decode"), versions[0]
    (worker,), model = cluster.workers, cluster.dispatcher.model
    model.directory.adapters.expect({"legal": first.adapter.hash})
    await announce(cluster, [worker], first)
    state = model.directory.workers[worker.id]
    state.kv_load += (whole_cache := state.record.page_count * B)
    queued = asyncio.create_task(ask(cluster).result())
    await eventually(lambda: model.queue.waiting)
    await announce(cluster, [worker])
    state.kv_load -= whole_cache

    assert (await ask(cluster, "tiny").result()).usage.completion_tokens == LENGTH
    assert model.queue.waiting == 1
    await announce(cluster, [worker], first)
    assert (await queued).choices[0].token_ids == first.tokens


async def test_an_adapters_prefix_is_fetched_from_a_busy_worker(start_cluster, versions):
    cluster = await measured_cluster(start_cluster, "decode", "decode")
    await announce(cluster, cluster.workers, versions[0])
    prompt, options = prompt_of(20 * B + 5, "fetched"), {"model": "legal", "max_tokens": LENGTH, **GREEDY}
    first = await cluster.client.generate(prompt, **options).result()
    await cluster.index_catches_up()
    warm = cluster.dispatcher.model.directory.workers[first.timings.decode_worker]
    warm.streams += 20
    second = await cluster.client.generate(prompt, **options).result()
    warm.streams -= 20

    assert second.timings.decode_worker != first.timings.decode_worker
    assert (second.choices, second.timings.fetched_n, second.timings.cache_n) == (first.choices, 20 * B, 20 * B)


async def test_a_queued_request_has_its_adapters_kv_restored_meanwhile(start_cluster, versions, tmp_path):
    cluster, first = await start_cluster("decode", kv_store=str(tmp_path)), versions[0]
    await announce(cluster, cluster.workers, first)
    await ask(cluster).result()
    (worker,) = await replace_workers(cluster, "decode")
    await announce(cluster, [worker], first)
    await saved(cluster)
    state = cluster.dispatcher.mirror.workers[worker.id]
    state.kv_load += (whole_cache := state.record.page_count * B)
    queued = asyncio.create_task(ask(cluster).result())
    await eventually(lambda: worker.loop.stats.kv_pages_cached == 3)
    state.kv_load -= whole_cache

    assert ((await queued).choices[0].token_ids, queued.result().timings.cache_n) == (first.tokens, 3 * B)
