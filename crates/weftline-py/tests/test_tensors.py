import time

import numpy as np
import pytest

from support import LONG, PATIENCE, Pair, pattern
from weftline import InvalidError, TimedOutError, TooLongError

CUBE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = {
    "c": CUBE,
    "fortran": np.asfortranarray(CUBE),
    "turned": CUBE.transpose(1, 2, 0),
    "strided": CUBE[:, ::-2, 1:],
    "broadcast": np.broadcast_to(np.arange(3), (2, 3)),
    "big-endian": CUBE.astype(">i2"),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), bool),
    "times": np.array(["2020-01-01"], "datetime64[ns]"),
    "long": pattern(LONG),
}


def passed(pair: Pair, tensors, **receiving):
    send = pair.a.isend_tensors(pair.to_b, 1, tensors)
    received, _ = pair.b.recv_tensors(1, timeout=PATIENCE, **receiving)
    send.wait(PATIENCE)
    return received


def test_every_layout_arrives_in_new_memory_and_in_any_given_layout(pair: Pair) -> None:
    new = passed(pair, ARRAYS)
    assert new["fortran"].flags.f_contiguous and list(new) == list(ARRAYS)
    for order in "CF":
        given = {name: np.zeros(array.shape, array.dtype, order) for name, array in ARRAYS.items()}
        passed(pair, ARRAYS, into=given)
        for name, array in ARRAYS.items():
            assert new[name].dtype.name == array.dtype.name
            assert np.array_equal(new[name], array) and np.array_equal(given[name], array), name


def test_nesting_and_plain_values_survive_and_other_objects_are_refused(pair: Pair) -> None:
    state = passed(pair, {"state": {0: (CUBE, None)}, "groups": [{"lr": 0.1, "name": "a\0b"}]})
    assert np.array_equal(state["state"][0][0], CUBE) and state["groups"] == [{"lr": 0.1, "name": "a\0b"}]
    with pytest.raises(TypeError, match="x is a set"):
        pair.a.send_tensors(pair.to_b, 1, {"x": {1}})
    with pytest.raises(InvalidError, match="object"):
        pair.a.send_tensors(pair.to_b, 1, np.array([None]))


def test_mismatch_says_how_and_leaves_the_message_first_in_line(pair: Pair) -> None:
    for tensors in ({"w": CUBE}, {"w": CUBE + 1}):
        pair.a.send_tensors(pair.to_b, 1, tensors)
    for into, words in [
        ({"w": np.zeros(24, np.float32)}, r"\(2, 3, 4\), and is float32 \(24,\)"),
        ({"w": np.zeros(CUBE.shape, np.int32)}, "int32"),
        ({"v": CUBE.copy()}, "'w' was sent"),
        ({"w": CUBE.copy(), "b": np.zeros(1)}, "'b' was not sent"),
    ]:
        with pytest.raises(InvalidError, match=words):
            pair.b.recv_tensors(1, into=into, timeout=PATIENCE)
    with pytest.raises(TooLongError):
        pair.b.recv_tensors(1, max_len=95, timeout=PATIENCE)
    with pytest.raises(TimedOutError):
        pair.b.recv(timeout=0.01)
    assert [pair.b.recv_tensors(1, timeout=PATIENCE)[0]["w"].min() for _ in range(2)] == [0, 1]


def test_cancelled_send_is_skipped(pair: Pair) -> None:
    assert pair.a.isend_tensors(pair.to_b, 1, pattern(LONG)).cancel()
    assert np.array_equal(passed(pair, CUBE), CUBE)


def test_polled_receive_fills_given_tensors_and_a_cancelled_one_takes_nothing(pair: Pair) -> None:
    assert pair.b.irecv_tensors(1).cancel()
    room = {"long": np.zeros_like(ARRAYS["long"])}
    receive = pair.b.irecv_tensors(1, into=room)
    assert not receive.done()
    send = pair.a.isend_tensors(pair.to_b, 1, {"long": ARRAYS["long"]})
    deadline = time.monotonic() + PATIENCE
    while not (receive.done() and send.done()):
        assert time.monotonic() < deadline
    assert receive.wait()[1].tag == 1
    assert np.array_equal(room["long"], ARRAYS["long"])
