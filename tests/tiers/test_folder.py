"""A tier's folder: what it keeps when full, who may read it, and what it leaves alone."""

import os
import shutil
import stat
import time
from itertools import chain

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton_core.hashing import hash_blocks
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.kv.page_files import FileSpan
from kvbaton_core.kv.staging import StagedMemory, WholePages
from kvbaton_core.tiers import folder
from kvbaton_core.tiers.segments import FILE_NAME, MOST_BLOCKS, SegmentIndex, segment_name
from tests.support.engines import TOKEN_BYTES, prompt_of
from tests.support.tiers import WHOLE_BLOCKS, ask, replace_workers, saved, segment_files, size_of

PROMPTS = st.lists(st.sampled_from([[0] * 20, [1] * 7, [2]]), min_size=1, max_size=6).map(
    lambda parts: [*chain(*parts)]
)


@given(st.lists(PROMPTS, max_size=5), PROMPTS)
def test_the_index_finds_the_longest_saved_prefix(saved_prompts, prompt):
    index, blocks = SegmentIndex(), set()
    for hashes in (hash_blocks(b"root", each, 1) for each in saved_prompts):
        matches = index.cover("f", hashes, 0)
        for start in range(matches[-1].end if matches else 0, len(hashes), MOST_BLOCKS):
            index.add(name := segment_name("f", b"root", hashes[start : start + MOST_BLOCKS]), 1)
            assert FILE_NAME.fullmatch(name.rpartition("/")[2])
        blocks.update(hashes)

    hashes = hash_blocks(b"root", prompt, 1)
    known = len(blocks.intersection(hashes))
    for start in range(known + 1):
        found = [block for match in index.cover("f", hashes, start) for block in range(match.start, match.end)]
        assert found == list(range(start, known))
    assert index.cover("another format", hashes, 0) == []


def test_a_tag_that_matches_by_chance_after_the_prompts_have_parted_counts_for_nothing():
    index, saved_hashes = SegmentIndex(), hash_blocks(b"root", [0] * MOST_BLOCKS, 1)
    index.add(segment_name("f", b"root", saved_hashes), 1)
    for lucky in range(5, MOST_BLOCKS):
        hashes = hash_blocks(b"root", [0] * 4 + [1] * (MOST_BLOCKS - 4), 1)
        hashes[lucky] = saved_hashes[lucky][:2] + hashes[lucky][2:]
        assert index.find("f", hashes, 0).end == 4


async def test_a_page_in_several_regions_is_restored_alone(tmp_path):
    regions = [torch.randint(256, (4, 2, size), dtype=torch.uint8) for size in (64, 24)]
    memory = StagedMemory(KvFormat("", "", "vllm", "", 16, 2 * (64 + 24), "", whole_pages=True), WholePages(regions))
    path = str(tmp_path / "pages.kv")
    await memory.save(PageSpan("", 0, 48, [0, 1, 2]), FileSpan("store", path, [b"a", b"b", b"c"], 3))
    await memory.restore(PageSpan("", 16, 32, [3]), FileSpan("store", path, [b"b"], 3, first_page=1))
    await memory.close()
    assert all(torch.equal(region[3], region[1]) for region in regions)


async def test_a_full_store_keeps_what_was_reused_and_remembers_that_after_a_restart(start, store):
    limit, shared = 1000 * TOKEN_BYTES, prompt_of(200, "shared")
    cluster = await start("decode", kv_store_size=limit)
    for _ in range(2):
        await ask(cluster, shared)
        await saved(cluster)
    later = await start("decode", kv_store_size=limit)
    for seed in range(7):
        await ask(later, prompt_of(200, seed))
        await saved(later)
        assert size_of(store) <= limit

    await replace_workers(later, "decode")
    found = [(await ask(later, prompt)).timings.restored_n for prompt in (shared, prompt_of(200, 6), prompt_of(200, 0))]
    assert found == [192, 192, 0]


async def test_a_cluster_that_sets_no_size_keeps_to_the_one_that_the_folder_has(start):
    clusters = [await start("decode", **size) for size in ({}, {"kv_store_size": "2TB"}, {})]
    assert [each.workers[0].record.tiers[0].limit_bytes for each in clusters] == [100e9, 2e12, 2e12]


@pytest.mark.parametrize(("room", "kept"), [(600, 512), (100, 96)])
async def test_a_prompt_larger_than_the_store_keeps_its_start(start, room, kept):
    cluster = await start("decode", kv_store_size=room * TOKEN_BYTES)
    await ask(cluster)
    await replace_workers(cluster, "decode")
    assert (await ask(cluster)).timings.restored_n == kept


async def test_the_folder_is_private_and_other_files_are_left_alone(start, store, monkeypatch):
    cluster = await start("decode")
    await ask(cluster)
    await saved(cluster)
    assert not [path for path in (store, *store.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077]

    tenant = segment_files(store)[0].parent
    foreign = [store / "notes.kv", store / "kvbaton-kv-2" / "later.kv", tenant.parent / "notes", tenant / "notes.txt"]
    for path in (*foreign, unfinished := tenant / folder.temporary_name("0" * 32)):
        path.parent.mkdir(exist_ok=True)
        path.write_text("text")
    await replace_workers(cluster, "decode")
    assert unfinished.exists()  # its writer may be at work
    monkeypatch.setattr(folder, "_ABANDONED_SECONDS", -1)
    await replace_workers(cluster, "decode")
    assert ((await ask(cluster)).timings.restored_n, unfinished.exists()) == (WHOLE_BLOCKS, False)

    folder.Folder(store).clear()
    assert (segment_files(store), all(path.exists() for path in foreign)) == ([], True)


def test_a_copy_of_a_store_is_another_store(tmp_path):
    original = folder.Folder(tmp_path / "original")
    first_id = original.open()
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    assert original.open() == first_id != folder.Folder(tmp_path / "copy").open()


@pytest.mark.parametrize(("idle_seconds", "is_kept"), [(60, True), (3600, False)])
def test_the_host_memory_of_a_killed_cluster_is_freed(tmp_path, monkeypatch, idle_seconds, is_kept):
    monkeypatch.setattr(folder, "HOST_MEMORY", tmp_path)
    killed = folder.Folder(folder.host_path("killed"))
    killed.open()
    folder.host_path("a plain file").touch()
    os.utime(killed.path / "id", (time.time() - idle_seconds,) * 2)
    folder.remove_abandoned_host_tiers()
    assert folder.host_path("killed").exists() == is_kept
