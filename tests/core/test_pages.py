"""The page pool against a plain account of who holds what."""

from hypothesis import given
from hypothesis import strategies as st

from kvbaton_core.engine.pages import PagePool

SIZE = 6
BLOCKS = st.sampled_from([bytes([number]) for number in range(8)])
STEPS = st.tuples(st.sampled_from(["acquire", "publish", "publish", "release"]), st.integers(0, 9), st.lists(BLOCKS))


@given(st.lists(STEPS, min_size=8, max_size=30))
def test_no_page_is_lost_given_out_twice_or_cached_under_another_blocks_name(steps):
    pool, owners, contents, index = PagePool(SIZE), [], {}, set()

    def held():
        return {page for pages in owners for page in pages}

    for action, number, blocks in steps:
        if action == "acquire":
            shared, new, spare = pool.find_prefix(dict.fromkeys(blocks)), number % 4, number // 4
            pages = pool.acquire(shared, new, spare)
            assert (pages is not None) == (len(held() | set(shared)) + new + spare <= SIZE)
            if pages is not None:
                fresh = set(pages[len(shared) :])
                assert (pages[: len(shared)], len(fresh), fresh & (held() | set(shared))) == (shared, new, set())
                contents |= dict.fromkeys(fresh)
                owners.append(pages)
        elif action == "release" and owners:
            pool.release(owners.pop(number % len(owners)))
        elif owners and blocks:
            pages = owners[number % len(owners)]
            if unfilled := [place for place, page in enumerate(pages) if contents[page] is None]:
                contents[pages[unfilled[0]]] = blocks[0]
                pages[unfilled[0]] = pool.publish(pages[unfilled[0]], blocks[0])

        for block, stored in pool.take_changes().items():
            (index.add if stored else index.discard)(block)
        assert (pool.held, pool.cached) == (len(held()), len(index))
        assert [contents[page] for page in pool.find_prefix(index)] == list(index)

    for pages in owners:
        pool.release(pages)
    assert sorted(pool.acquire(new=SIZE)) == list(range(SIZE))
