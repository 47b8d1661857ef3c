import gc
import time

import numpy as np
import pytest

from support import LONG, PATIENCE, Pair, pattern
from weftline import CancelledError, InvalidError, RefusedError, TimedOutError, wait_all, wait_any


def until_done(handle) -> None:
    deadline = time.monotonic() + PATIENCE
    while not handle.done():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_polling_alone_sees_the_end_and_wait_gives_the_value_each_time(pair: Pair) -> None:
    sent, room = pattern(LONG), np.zeros(LONG, np.uint8)
    receive = pair.b.irecv_into(room, 1)
    assert not receive.done()
    with pytest.raises(TimedOutError):
        receive.wait(0.01)
    send = pair.a.isend(pair.to_b, 1, sent, data=5)
    until_done(receive)
    until_done(send)
    assert (send.wait(), receive.wait().data, receive.wait(0).nbytes) == (None, 5, LONG)
    assert np.array_equal(room, sent) and not receive.cancel()


def test_cancelled_receive_loses_nothing_and_cancelled_send_is_not_received(pair: Pair) -> None:
    receive, send = pair.b.irecv(1), pair.a.isend(pair.to_b, 2, memory := bytearray(LONG))
    assert receive.cancel() and send.cancel() and receive.done()
    memory.clear()
    for handle in (receive, send):
        with pytest.raises(CancelledError):
            handle.wait()
    pair.a.send(pair.to_b, 1, b"kept")
    assert pair.b.recv(timeout=PATIENCE)[0] == b"kept"


def test_dropped_send_goes_on_and_dropped_receive_takes_nothing(pair: Pair) -> None:
    pair.b.irecv(1)
    pair.a.isend(pair.to_b, 1, pattern(LONG))
    gc.collect()
    assert pair.b.recv(1, timeout=PATIENCE)[0] == pattern(LONG).tobytes()


def test_waits_for_any_and_for_all(pair: Pair, threads) -> None:
    receives = [pair.b.irecv(tag) for tag in range(3)]
    for wait in (wait_any, wait_all):
        with pytest.raises(TimedOutError):
            wait(receives, 0.01)
    waiting = threads.submit(wait_any, receives, PATIENCE)
    time.sleep(0.02)
    pair.a.send(pair.to_b, 2, b"2")
    assert waiting.result(PATIENCE) is receives[2]
    wait_all([pair.a.isend(pair.to_b, tag, b"%d" % tag) for tag in (1, 0)], PATIENCE)
    assert [message for message, _ in wait_all(receives, PATIENCE)] == [b"0", b"1", b"2"]
    with pytest.raises(InvalidError, match="no handle"):
        wait_any([])


def test_sendrecv_of_long_messages_does_not_deadlock(pair: Pair, threads) -> None:
    theirs = threads.submit(pair.b.sendrecv, pair.to_a, 1, pattern(LONG, 1), timeout=PATIENCE)
    room = np.zeros(LONG, np.uint8)
    assert pair.a.sendrecv(pair.to_b, 1, pattern(LONG, 2), into=room, timeout=PATIENCE).nbytes == LONG
    assert np.array_equal(room, pattern(LONG, 1)) and theirs.result()[0] == pattern(LONG, 2).tobytes()


def test_lists_of_buffers_go_end_to_end(pair: Pair) -> None:
    body, rooms = pattern(LONG), [bytearray(2), np.zeros(LONG + 3, np.uint8)]
    send = pair.a.isend(pair.to_b, 1, [b"head", b"", body, b"!"])
    pair.b.recv_into(rooms, 1, timeout=PATIENCE)
    send.wait(PATIENCE)
    assert b"".join(map(bytes, rooms)) == b"head" + body.tobytes() + b"!"


def test_puts_and_gets_have_handles_that_raise_their_errors(pair: Pair) -> None:
    with pair.b.register(bytearray(LONG)) as region:
        pair.a.iput(pair.to_b, region.key, pattern(LONG)).wait(PATIENCE)
        pair.a.iget(pair.to_b, region.key, back := np.zeros(LONG, np.uint8)).wait(PATIENCE)
        until_done(outside := pair.a.iput(pair.to_b, region.key, b"x", offset=LONG))
    assert np.array_equal(back, pattern(LONG))
    with pytest.raises(RefusedError):
        outside.wait()
