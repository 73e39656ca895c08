"""The scheduler against a model that only remembers which token it put in which slot of which page."""

from collections import defaultdict
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton_core.engine.scheduler import Sample, Scheduler
from kvbaton_core.jobs import Job, Priority, Sampling, Started, Token
from kvbaton_core.rates import StepRates

B = 4


def next_token(tokens, choice):
    return (sum(tokens) + len(tokens) + choice) % 3


def expected(prompt, choice, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, choice))
    return tokens[len(prompt) :]


class Rig:
    def __init__(self, pages=16, step_tokens=8):
        self.slots = defaultdict(dict)
        self.scheduler = Scheduler(pages, B, step_tokens, self._copy_page)
        self.events = []

    def add(self, name, prompt, max_tokens=1, n=1, **options):
        self.scheduler.add(Job(name, prompt, Sampling(max_tokens), choices={i: [] for i in range(n)}), **options)

    def step(self):
        plan, samples = self.scheduler.schedule(), {}
        for work in plan.work:
            sequence, end = work.sequence, work.sequence.computed + work.count
            self.write(sequence, end)
            held = [self.slots[sequence.pages[position // B]][position % B] for position in range(end)]
            assert held == [sequence.tokens[: position + 1] for position in range(end)]
            samples |= {each: Sample(next_token(sequence.tokens, each.choice)) for each in work.samplers}
        self.events += plan.started + self.scheduler.update(plan, samples)
        return [(work.sequence.job.id, work.count) for work in plan.work]

    def write(self, sequence, end):
        for position in range(sequence.computed, end):
            self.slots[sequence.pages[position // B]][position % B] = sequence.tokens[: position + 1]

    def finish(self):
        while self.step():
            pass

    def tokens(self, name, choice=0):
        return [e.token_id for e in self.events if isinstance(e, Token) and (e.job_id, e.choice) == (name, choice)]

    def cached(self, name):
        (started,) = [e for e in self.events if isinstance(e, Started) and e.job_id == name]
        return started.cached_tokens

    def _copy_page(self, source, target):
        self.slots[target] = dict(self.slots[source])


def test_a_long_prompt_is_chunked_and_running_streams_go_first():
    rig = Rig()
    rig.add("stream", [1], max_tokens=9)
    rig.step()
    rig.add("long", [2] * 18)
    rig.add("later", [0] * 3)
    assert [rig.step() for _ in range(3)] == [
        [("stream", 1), ("long", 8)],
        [("stream", 1), ("long", 8)],
        [("stream", 1), ("long", 2), ("later", 3)],
    ]


def test_no_stream_waits_however_many_there_are():
    rig = Rig(step_tokens=2)
    rig.add("many", [1], max_tokens=3, n=5)
    rig.step()
    rig.add("late", [2])
    assert rig.step() == [("many", 1)] * 5 + [("late", 1)]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    rig = Rig(pages=6)
    prompts = {"a": [0] * 9, "b": [1] * 9, "a again": [0] * 9, "c": [2] * 9, "a once more": [0] * 9, "b again": [1] * 9}
    for name, prompt in prompts.items():
        rig.add(name, prompt)
        rig.finish()
    assert [rig.cached(name) for name in prompts] == [0, 0, 8, 0, 8, 4]


def test_prompts_under_different_cache_roots_share_nothing():
    rig = Rig()
    for root in (b"one", b"two"):
        rig.scheduler.add(Job(root.decode(), [1] * 9, Sampling(1), root))
        rig.finish()
    assert rig.cached("two") == 0


def test_the_youngest_stream_is_preempted_and_both_finish():
    rig = Rig(pages=8, step_tokens=64)
    rig.add("old", [0] * 3 * B, max_tokens=3 * B)
    rig.add("young", [1] * 3 * B, max_tokens=3 * B)
    rig.finish()
    assert rig.tokens("young") == expected([1] * 3 * B, 0, 3 * B)
    assert rig.events[-1].job_id == "young"
    assert rig.scheduler.stats().preemptions == 1
    assert rig.scheduler.stats().tokens_recomputed > 0


def test_reservations_take_at_most_half_of_the_pages_unless_there_is_only_one():
    scheduler = Rig(pages=16).scheduler
    assert [scheduler.reserve(Job(str(i), [i] * (4 * B - 1), Sampling(2))) for i in range(3)] == [0, 0, None]
    scheduler.abort("0")
    scheduler.abort("1")
    assert scheduler.reserve(Job("large", [1] * 14 * B, Sampling(2))) == 0


ACTIONS = st.lists(
    st.tuples(
        st.sampled_from(["add", "add", "prefill", "take over", "carry on", "abort", "abort choice"]),
        st.lists(st.integers(0, 1), min_size=1, max_size=5 * B),
        st.integers(2, 3 * B),
        st.integers(1, 3),
        st.integers(0, 5 * B),
        st.sampled_from(Priority),
    ),
    max_size=14,
)


@settings(max_examples=400)
@given(ACTIONS, st.integers(8, 14), st.integers(1, 24), st.sampled_from([StepRates(), StepRates(100, 1, 0, 4)]))
def test_any_mix_of_work_gives_the_right_tokens_and_leaks_nothing(actions, pages, step_tokens, rates):
    rig, due, leases = Rig(pages, step_tokens), {}, []
    scheduler = rig.scheduler
    scheduler.pace.rates = rates
    for index, (action, prompt, count, n, number, priority) in enumerate(actions):
        name = str(index)
        job = Job(name, prompt, Sampling(count), choices={i: [] for i in range(n)}, priority=priority)
        answers = {choice: expected(prompt, choice, count) for choice in range(n)}
        if action == "add":
            scheduler.add(job)
            due |= {(name, choice): answer for choice, answer in answers.items()}
        elif action == "prefill":
            scheduler.add(job, prefill_only=True)
            leases.append(name)
            due |= {(name, choice): answer[:1] for choice, answer in answers.items()}
        elif action == "take over" and scheduler.reserve(job) is not None:
            sequence = scheduler.reservation(name)
            arrived = max(sequence.computed, min(len(prompt), number))  # the rest of the transfer fails
            rig.write(sequence, arrived)
            scheduler.advance(sequence, arrived)
            scheduler.resume(name, {choice: answer[0] for choice, answer in answers.items()})
            due |= {(name, choice): answer[1:] for choice, answer in answers.items()}
        elif action == "carry on":
            sent = {choice: 1 + (number + choice) % (count - 1) for choice in answers}
            scheduler.add(replace(job, choices={c: answers[c][: sent[c]] for c in answers}))
            due |= {(name, choice): answer[sent[choice] :] for choice, answer in answers.items()}
        elif action.startswith("abort") and (victim := str(number % (index + 1))) not in leases:
            choice = n - 1 if action == "abort choice" else None
            scheduler.abort(victim, choice)
            due |= {key: rig.tokens(*key) for key in due if key[0] == victim and choice in (None, key[1])}
        for _ in range(number % 4):
            rig.step()

    for name in leases:  # in order of arrival, as each is fetched in turn
        rig.finish()
        scheduler.abort(name)
    rig.finish()
    assert {key: rig.tokens(*key) for key in due} == due
    assert (scheduler.stats().active_requests, scheduler.stats().kv_pages_held) == (0, 0)
