"""What a full tier keeps."""

import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton_core.tiers.retention import PAUSED_SECONDS, Retention, Use
from tests.support import chat_models
from tests.support.engines import GREEDY, TOKEN_BYTES, prompt_of
from tests.support.tiers import ask, replace_workers, saved, segment_files
from tests.support.waiting import eventually


class CountedTier(Retention):
    """A tier of entries of size 1."""

    def use(self, key, now, **use):
        self.put(key, 1, self.priority_after(Use(**use), key, 1, now), use.get("tenant", ""), now)
        while self.size_bytes > self.limit_bytes:
            self.remove(self.victim())


def test_hints_outlast_paused_conversations_then_reused_prefixes_then_prompts_seen_once():
    tier, gone = CountedTier(4), []
    for key, use in enumerate([{"hint_seconds": 300}, {"paused": True}, {"reused": True}, {}]):
        tier.use(key, now=key, **use)
    for now in range(10, 1000, 10):
        tier.use(now, now)
        gone += [(key, now) for key in range(4) if key not in tier.entries and key not in dict(gone)]
    assert gone == [(3, 10), (2, 200), (1, 330), (0, 630)]


def test_a_tenant_that_hints_everything_keeps_only_its_share_and_regains_it_as_hints_run_out():
    tier = CountedTier(40)
    tier.use(-1, 0, tenant="other")
    for key in range(100):
        tier.use(key, now=key, tenant="greedy", hint_seconds=3600)
        tier.use(1000 + key, now=key, tenant="other")
    assert sorted(key for key in tier.entries if key < 80) == list(range(10))

    tier.use(2000, now=3700, tenant="greedy", hint_seconds=3600)
    assert tier.entries[2000].priority > 3700 + 3600


def test_a_head_start_counts_in_a_tier_whose_oldest_entry_is_a_month_old():
    tier = CountedTier(10)
    tier.use(0, now=0)
    for paused in (False, True):
        tier.use(1, now=3e6, paused=paused)
    assert tier.entries[1].priority == 3e6 + PAUSED_SECONDS


@given(st.lists(st.tuples(st.integers(0, 5), st.none() | st.integers(0, 1000))))
def test_the_victim_always_has_the_lowest_priority(changes):
    tier = Retention(100)
    for key, priority in changes:
        tier.remove(key) if priority is None else tier.put(key, key, priority, "", now=0)
        lowest = min((entry.priority for entry in tier.entries.values()), default=math.inf)
        assert (tier.victim(below=lowest), tier.size_bytes) == (None, sum(tier.entries))
        assert not tier.entries or tier.entries[tier.victim()].priority == lowest


async def test_a_hinted_prompt_outlasts_later_ones(start):
    cluster, hinted = await start("decode", kv_store_size=800 * TOKEN_BYTES), prompt_of(200, "hinted")
    await cluster.client.generate(hinted, max_tokens=1, keep_seconds=300, **GREEDY).result()
    for seed in range(5):
        await saved(cluster)
        await ask(cluster, prompt_of(200, seed))
    await replace_workers(cluster, "decode")
    assert [(await ask(cluster, each)).timings.restored_n for each in (hinted, prompt_of(200, 0))] == [192, 0]


@pytest.mark.parametrize(
    ("answer", "is_paused"), [('<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>', True), ("Noon.", False)]
)
async def test_a_split_conversation_that_calls_a_tool_gets_a_head_start(start, store, tmp_path, answer, is_paused):
    cluster = await start("prefill", "decode", model=chat_models.save_chat_model(tmp_path / "qwen", chat_models.QWEN))
    model = cluster.dispatcher.model
    tokens = model.validator.tokenizer.backend.encode(answer, add_special_tokens=False).ids
    for worker in cluster.workers:
        worker.gate.model = chat_models.Reciter(tokens, model.checkpoint.vocab_size)
    await cluster.client.chat("When?", tools=[{"type": "function", "function": {"name": "clock"}}]).result()
    await saved(cluster)

    def head_starts():
        return {path.stat().st_mtime - time.time() > PAUSED_SECONDS / 2 for path in segment_files(store)}

    await eventually(lambda: head_starts() == {is_paused})
