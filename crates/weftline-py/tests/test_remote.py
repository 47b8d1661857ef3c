import pickle
from typing import Any

import numpy as np
import pytest

from support import LONG, PATIENCE, Pair, pattern
from weftline import InvalidError, Key, RefusedError


def test_put_is_visible_on_return_and_get_reads_it_back(pair: Pair) -> None:
    memory, sent, back = np.zeros(LONG + 5, np.uint8), pattern(LONG), np.zeros(LONG, np.uint8)
    with pair.b.register(memory) as region:
        key = pickle.loads(pickle.dumps(region.key))
        assert key == Key(int(region.key)) and str(int(key)) not in repr(key)
        pair.a.put(pair.to_b, key, b"12345")
        assert memory[:5].tobytes() == b"12345"
        pair.a.put(pair.to_b, key, sent, offset=5, notify=7)
        note = pair.b.notification(timeout=PATIENCE)
        assert (note.peer, note.data, note.key, note.offset, note.nbytes) == (pair.to_a, 7, key, 5, LONG)
        pair.a.get(pair.to_b, key, back, offset=5)
    assert np.array_equal(memory[5:], sent) and np.array_equal(back, sent)


ROWS = [[4, 0, 2], [0, 6, 1]]


def test_pieces_may_be_any_rows_of_integers(pair: Pair) -> None:
    forms: list[Any] = [
        ROWS,
        np.asfortranarray(ROWS),
        *(np.array(ROWS, kind) for kind in ("i8", "u4", ">i8", "i2")),
    ]
    for pieces in forms:
        with pair.b.register(memory := bytearray(b"." * 8)) as region:
            pair.a.put(pair.to_b, region.key, b"abcdef", offset=1, pieces=pieces)
            pair.a.get(pair.to_b, region.key, back := bytearray(b"-" * 6), offset=1, pieces=pieces)
        assert (memory, back) == (b".ef....a", b"a---ef")


def test_bad_list_writes_nothing(pair: Pair) -> None:
    wrong: list[tuple[Any, str]] = [
        (np.array([[0, 0, 1], [0, -1, 1]]), "piece 1"),
        (np.array([[0.5, 0, 1]]), "3 integers"),
        (np.array([0, 0, 1]), "3 integers"),
        ([[0, 0]], "a length"),
        ([[0, 0, 1], [3, 0, 2]], "outside a buffer of 4"),
        (np.zeros((2**22 + 1, 3), np.int8), "limit is 4194304"),
    ]
    with pair.b.register(memory := bytearray(4)) as region:
        for pieces, words in wrong:
            with pytest.raises(InvalidError, match=words):
                pair.a.put(pair.to_b, region.key, b"abcd", pieces=pieces)
        with pytest.raises(RefusedError):
            pair.a.put(pair.to_b, region.key, b"abcd", pieces=[[0, 0, 1], [0, 3, 2]])
    assert memory == bytes(4)


def test_atomics_work_on_an_allocated_region_whose_array_outlives_it(pair: Pair) -> None:
    with pair.b.allocate(16, "RWA") as region:
        words, key = np.frombuffer(memoryview(region), np.int64), region.key
        assert pair.a.fetch_add(pair.to_b, key, -5, offset=8) == 0
        assert pair.a.swap(pair.to_b, key, 3, offset=8) == -5
        assert [pair.a.compare_swap(pair.to_b, key, old, 9, offset=8) for old in (4, 3)] == [3, 3]
    del region
    with pytest.raises(RefusedError):
        pair.a.put(pair.to_b, key, b"late")
    assert words.tolist() == [0, 9]


def test_region_holds_its_memory_and_its_rights_until_it_is_collected(pair: Pair) -> None:
    region = pair.b.register(memory := bytearray(4), "r")
    key = region.key
    with pytest.raises(BufferError):
        memory.clear()
    with pytest.raises(RefusedError) as refusal:
        pair.a.put(pair.to_b, key, b"abcd")
    assert refusal.value.peer == pair.to_b
    del region
    memory.clear()
    with pytest.raises(RefusedError):
        pair.a.get(pair.to_b, key, bytearray(4))
    with pytest.raises(InvalidError, match="letters"):
        pair.b.allocate(8, "x")


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_atomics_wrap_in_each_type_and_leave_their_neighbours(pair: Pair, dtype: Any) -> None:
    most, least = int(np.iinfo(dtype).max), int(np.iinfo(dtype).min)
    words = np.array([7, most, 7], dtype)
    with pair.b.register(words, "rwa") as region:
        at: dict[str, Any] = {"offset": words.itemsize, "dtype": dtype}
        assert pair.a.fetch_add(pair.to_b, region.key, 1, **at) == most
        assert pair.a.swap(pair.to_b, region.key, most, **at) == least
        assert pair.a.compare_swap(pair.to_b, region.key, most, 3, **at) == most
        with pytest.raises(OverflowError):
            pair.a.swap(pair.to_b, region.key, most + 1, **at)
    assert words.tolist() == [7, 3, 7]
