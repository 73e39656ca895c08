"""A tier keeps adapters' KV apart, and still knows whose it is."""

from kvbaton_core.adapters import Adapter
from kvbaton_core.tiers.folder import Folder
from router.api.auth import tenant_of
from tests.support.adapters import AdaptedReference, save_adapter
from tests.support.engines import GREEDY
from tests.support.tiers import PROMPT, WHOLE_BLOCKS, replace_workers, saved, segment_files
from tests.support.waiting import eventually


async def test_adapters_share_no_saved_kv_and_theirs_counts_as_their_tenants(start, store, tiny_model, tmp_path):
    cluster = await start(api_key=["mine", "theirs"])
    folders = {name: save_adapter(tmp_path / name, tiny_model, seed) for seed, name in enumerate("ab")}
    adapters = [Adapter.open(name, folder) for name, folder in folders.items()]
    expected = {name: AdaptedReference(tiny_model, folder).greedy(PROMPT, 4) for name, folder in folders.items()}

    async def restored_by_a_new_worker(*requests):
        (worker,) = await replace_workers(cluster, "decode")
        for adapter in adapters:
            await worker.loop.add_adapter(adapter)
        worker.amend(adapters={adapter.name: adapter.hash for adapter in adapters})
        await eventually(lambda: cluster.dispatcher.model.directory.workers[worker.id].record.adapters)
        counts = []
        for key, model in requests:
            answer = await cluster.client_with(key).generate(PROMPT, model=model, max_tokens=4, **GREEDY).result()
            assert (answer.choices[0].token_ids == expected[model or "a"]) == bool(model)
            assert answer.timings.cache_n == answer.timings.restored_n
            counts.append(answer.timings.restored_n)
        await saved(cluster)
        return counts

    assert await restored_by_a_new_worker(("mine", "a"), ("theirs", "a")) == [0, 0]
    assert await restored_by_a_new_worker(("mine", ""), ("mine", "b"), ("mine", "a")) == [0, 0, WHOLE_BLOCKS]
    (tier,) = cluster.workers[0].cache.tiers
    assert len({entry.tenant for entry in tier.retention.entries.values()}) == 2
    assert len(segment_files(store)) == 8
    Folder(store).clear(tenant_of("mine", ""))
    assert len(segment_files(store)) == 2
    assert await restored_by_a_new_worker(("mine", "a"), ("theirs", "a")) == [0, WHOLE_BLOCKS]
