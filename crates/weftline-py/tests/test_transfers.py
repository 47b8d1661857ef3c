import asyncio
import pickle
import time

import numpy as np
import pytest

from support import PATIENCE, Pair, pattern
from weftline import (
    ClosedError,
    Endpoint,
    InvalidError,
    Key,
    Keys,
    PeerFailedError,
    RefusedError,
    TimedOutError,
    aio,
)

LAYERS, PAGES, PAGE = 3, 16, 3000


def pool(seed):
    return [pattern(PAGES * PAGE, seed + layer).reshape(PAGES, PAGE) for layer in range(LAYERS)]


def test_one_plan_runs_with_new_page_numbers_of_any_integer_type(pair: Pair) -> None:
    ours, theirs, expected = pool(0), pool(10), np.array(pool(10))
    plan, regions = pair.a.prepare(ours, page_bytes=PAGE), [pair.b.register(layer) for layer in theirs]
    keys = [region.key for region in regions]
    for number, kind in enumerate([list, np.array, lambda pages: np.array(pages, np.int32)[::-1]]):
        local, remote = kind([number, 15, 7]), kind([3 * number, 3 * number + 1, 12 + number])
        plan.iput(pair.to_b, keys, local, remote, notify=number).wait(PATIENCE)
        expected[:, remote] = np.array(ours)[:, local]
        assert pair.b.notification(number, timeout=PATIENCE).nbytes == LAYERS * 3 * PAGE
        assert np.array_equal(theirs, expected)
    plan.get(pair.to_b, keys, [1], [11])
    assert np.array_equal(np.array(ours)[:, 1], expected[:, 11])


@pytest.mark.parametrize("pages", [100, 2**16, 2**18])
def test_lists_of_any_length_keep_every_bit_of_their_page_numbers(pair: Pair, pages: int) -> None:
    ours, theirs = np.arange(1, pages + 1), np.zeros(pages, int)
    plan, region = pair.a.prepare([ours], page_bytes=8), pair.b.register(theirs)
    random = np.random.default_rng(pages)
    for count in [*range(1, 10), 99]:
        local, remote = (random.permutation(pages)[:count] for _ in range(2))
        theirs[:] = 0
        plan.iput(pair.to_b, [region.key], local, remote).wait(PATIENCE)
        assert np.array_equal(theirs[remote], ours[local])
        assert np.count_nonzero(theirs) == count


def test_four_million_pieces_are_one_transfer(pair: Pair) -> None:
    count = 2**22
    ours, theirs = pattern(count).reshape(2, -1), np.zeros((2, count // 2), np.uint8)
    index = np.arange(count)
    buffer, local, key, remote = index // (count // 2), index % (count // 2), index % 2, index[::-1] // 2
    plan = pair.a.prepare(list(ours), pieces=np.column_stack([buffer, local, key, remote, np.ones_like(index)]))
    with pair.b.register(theirs[0]) as first, pair.b.register(theirs[1]) as second:
        plan.put(pair.to_b, [first.key, second.key], timeout=PATIENCE)
    assert np.array_equal(theirs[key, remote], ours.ravel())


def test_bad_plans_and_pages_say_why(pair: Pair) -> None:
    plan, region = pair.a.prepare(bytes(2 * PAGE), page_bytes=PAGE), pair.b.register(bytearray(PAGE))
    for arguments, words in [
        ((region.key, [2], [0]), "past the last"),
        ((region.key, [0], [0, 0]), "1 local pages and 2 remote"),
        ((region.key, np.array([-1]), [0]), "page"),
        ((region.key, [0]), "come together"),
        (([region.key] * 2,), "needs 1 keys"),
    ]:
        with pytest.raises(InvalidError, match=words):
            plan.iput(pair.to_b, *arguments).wait(PATIENCE)
    with pytest.raises(InvalidError, match="read-only"):
        plan.get(pair.to_b, region.key)
    with pytest.raises(RefusedError):
        plan.put(pair.to_b, region.key, [0], [1])
    with pytest.raises(InvalidError, match="outside a region of 4"):
        pair.a.prepare(bytes(4), pieces=[[0, 2, 0, 0, 3]])


@pytest.mark.parametrize("is_allocated", [False, True])
def test_put_through_a_revoked_grant_lands_nowhere(pair: Pair, is_allocated: bool) -> None:
    owned = pair.b.allocate(4) if is_allocated else bytearray(4)
    region = owned if is_allocated else pair.b.register(owned)
    with pair.b.grant(region) as grant:
        for _ in range(4):
            pair.a.put(pair.to_b, grant.key, b"mine", notify=1)
        with pytest.raises(RefusedError):
            pair.a.get(pair.to_b, grant.key, bytearray(4))
    with pytest.raises(RefusedError):
        pair.a.put(pair.to_b, grant.key, b"late")
    assert bytes(owned) == b"mine" and pair.b.poll_notification() is None


def test_notifications_are_taken_by_value_and_a_wait_ends_with_its_peer(pair: Pair, threads) -> None:
    with pair.b.register(bytearray(1)) as region:
        for value in (1, 2, 3):
            pair.a.put(pair.to_b, region.key, b"x", notify=value)
        assert pair.b.notification(3, timeout=PATIENCE).data == 3 and pair.b.poll_notification(3) is None
        with pytest.raises(TimedOutError):
            pair.b.notification(4, timeout=0.01)
        waiting = threads.submit(pair.b.notification, 4, source=pair.to_a, timeout=PATIENCE)
        pair.a.close()
        with pytest.raises(PeerFailedError):
            waiting.result(PATIENCE)
        assert [pair.b.notification(source=pair.to_a).data for _ in range(2)] == [1, 2]


def test_plans_and_tensors_can_be_awaited() -> None:
    async def main() -> None:
        async with aio.Endpoint() as a, aio.Endpoint() as b:
            peer, region = a.peer(b.address), b.register(memory := bytearray(4))
            with b.grant(region) as grant:
                await a.prepare(b"abcd", page_bytes=2).put(peer, grant.keys, [0, 1], [1, 0], notify=9)
                assert (await b.notification(9)).nbytes == 4 and memory == b"cdab"
            await a.send_tensors(peer, 1, {"x": np.arange(3)})
            assert (await b.recv_tensors(1))[0]["x"].tolist() == [0, 1, 2]

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


@pytest.mark.parametrize("progress", ["thread", "manual"])
def test_queued_transfers_end_by_polling_by_cancelling_or_at_the_close(progress: str) -> None:
    with Endpoint(progress=progress) as a, Endpoint() as b, b.register(memory := bytearray(3)) as region:
        plan, peer = a.prepare(b"abc", page_bytes=1), a.peer(b.address)
        good, bad = (plan.iput(peer, region.key, [page], [0]) for page in (0, 3))
        deadline = time.monotonic() + PATIENCE
        while not (good.done() and bad.done()):
            assert time.monotonic() < deadline
        with pytest.raises(InvalidError, match="past the last"):
            bad.wait()
        was_cancelled = plan.iput(peer, region.key, [1], [1]).cancel()
        plan.iput(peer, region.key, [2], [2], notify=1)
        a.close()
        assert b.notification(1, timeout=PATIENCE) and (memory == b"abc" or (was_cancelled and memory == b"a\0c"))
        with pytest.raises(ClosedError):
            plan.iput(peer, region.key).wait(PATIENCE)


def test_keys_are_a_sequence_that_pickles():
    keys = Keys([5, 2**64 - 1, 7])
    assert (len(keys), [int(key) for key in keys], keys[-1]) == (3, [5, 2**64 - 1, 7], Key(7))
    assert pickle.loads(pickle.dumps(keys)) == keys
    for outside in (3, -4):
        with pytest.raises(IndexError):
            keys[outside]
