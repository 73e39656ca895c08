"""Which inputs run together, and in what order."""

from hypothesis import given
from hypothesis import strategies as st

from kvbaton_core.embeddings.batching import Batcher, EmbeddingJob

STEP = 128
JOBS = st.builds(EmbeddingJob, st.lists(st.integers(1, 200), min_size=1, max_size=30), st.integers(0, 2), st.booleans())


def batcher_with(*jobs, lanes=1):
    batcher = Batcher(STEP, lanes)
    for job in jobs:
        batcher.add(job)
    return batcher


def owners(batch):
    return {row.job for row in batch}


@given(st.lists(JOBS, max_size=6), st.integers(1, 4))
def test_each_input_runs_once_by_rank_in_batches_that_fit_and_have_little_padding(jobs, lanes):
    batches = list(iter(batcher_with(*jobs, lanes=lanes).take_batch, []))
    rows = [row for batch in batches for row in batch]
    assert len(rows) == len(set(rows)) == sum(len(job.lengths) for job in jobs)
    assert [row.job.rank for row in rows] == sorted(row.job.rank for row in rows)
    for batch in batches:
        lengths = [job.lengths[number] for job, number in batch]
        padded = len(lengths) * max(lengths)
        assert padded <= max(STEP, *lengths) and padded - sum(lengths) <= STEP / 16
        assert len({job.has_prompt for job in owners(batch)}) == 1


def test_queries_of_one_length_share_a_batch():
    jobs = [EmbeddingJob([10]) for _ in range(5)]
    assert owners(batcher_with(*jobs).take_batch()) == set(jobs)


def test_a_query_passes_any_amount_of_bulk_work():
    for batches_before in (0, 1):
        batcher, query = batcher_with(*(EmbeddingJob([100] * 20) for _ in range(50))), EmbeddingJob([5])
        for _ in range(batches_before):
            batcher.take_batch()
        batcher.add(query)
        assert query in owners(batcher.take_batch() + batcher.take_batch())


def test_endless_queries_do_not_starve_bulk_work():
    batcher = batcher_with(bulk := EmbeddingJob([100] * 10))
    for _ in range(20):
        batcher.add(EmbeddingJob([5]))
        batcher.take_batch()
    assert not bulk.waiting


def test_only_a_job_that_others_keep_from_starting_is_overdue():
    front, started, late = (EmbeddingJob([length] * 3, start_by=1) for length in (100, 90, 110))
    batcher = batcher_with(front, started, late)
    assert owners(batcher.take_batch()) == {started}
    assert (batcher.take_overdue(0.5), batcher.take_overdue(2)) == ([], [late])
    assert late not in owners(row for batch in iter(batcher.take_batch, []) for row in batch)
