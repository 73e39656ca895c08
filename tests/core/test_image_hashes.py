"""Images in block hashes and in the seals of chunks."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvbaton_core.jobs import Image, Job, Sampling
from kvbaton_core.kv.chunk import ChunkHeaders, TransferError
from kvbaton_core.rpc.wire import pack_job, unpack_job
from kvbaton_core.tiers.saver import Transcript
from router.lifecycle.images import images_within
from router.workers.state import PromptBlocks
from tests.core.test_kv_chunks import FORMAT

SIZE, LENGTH = FORMAT.block_size, 23
ANSWER = [7] * 9
images = st.integers(0, LENGTH - 2).map(lambda start: Image(b"red", b"file", start, start + 2, b"layout"))


def job_with(*images):
    return Job("job", [1] * LENGTH, Sampling(2), b"root", images=images)


def with_answer(job):
    return Transcript(job, 0, ANSWER).hashes(SIZE)


@given(images, st.sampled_from([{"hash": b"blue"}, {"layout": b"other grid"}]))
def test_blocks_are_shared_up_to_an_images_first_token_and_never_after(image, change):
    ours, theirs, text = map(with_answer, (job_with(image), job_with(replace(image, **change)), job_with()))
    first = image.start // SIZE

    assert ours[:first] == theirs[:first] == text[:first]
    assert len({*ours[first:], *theirs[first:], *text[first:]}) == 3 * ((LENGTH + len(ANSWER)) // SIZE - first)


@given(images, st.integers(0, LENGTH))
def test_the_router_and_a_worker_that_hashes_in_slices_agree(image, first_slice):
    job = unpack_job(pack_job(job_with(image)))
    job.prompt_hashes(SIZE, first_slice)

    assert job.images == (image,)
    assert job.prompt_hashes(SIZE) == PromptBlocks(job.prompt, job.cache_root, job.images)[SIZE]


def test_a_chunk_of_another_image_is_refused_from_its_first_token_on():
    red = Image(b"red", b"", 2 * SIZE, 2 * SIZE + 3)
    ours, theirs = (ChunkHeaders(job_with(image), FORMAT) for image in (red, replace(red, hash=b"blue")))
    ours.check(theirs.make(SIZE, 2 * SIZE))
    for start in (2 * SIZE, 3 * SIZE):
        ours.check(ours.make(start, start + SIZE))
        with pytest.raises(TransferError, match="another prompt"):
            ours.check(theirs.make(start, start + SIZE))


@pytest.mark.parametrize(("most", "length", "count"), [(2, 2, 0), (4, 2, 0), (5, 5, 1), (7, 6, 1), (9, 9, 2)])
def test_a_fetched_prefix_cuts_no_image(most, length, count):
    both = Image(b"", b"", 2, 5), Image(b"", b"", 6, 8)
    assert images_within(both, most) == (length, both[:count])
