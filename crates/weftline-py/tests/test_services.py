import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weftline
from support import LONG, PATIENCE, Pair, pattern


def test_stream_carries_bytes_in_order_and_closes_by_halves(pair: Pair, threads: ThreadPoolExecutor) -> None:
    sent = pattern(9 * LONG).tobytes()
    with pair.b.listen_for_streams(80) as listener, pair.a.open_stream(pair.to_b, 80) as near:
        far = listener.accept(timeout=PATIENCE)
        with pytest.raises(TimeoutError):
            far.recv(1, timeout=0)
        reading = threads.submit(lambda: b"".join(iter(lambda: far.recv(1 << 40), b"")))
        near.sendall(sent)
        near.shutdown(socket.SHUT_WR)
        assert reading.result(PATIENCE) == sent and far.peer == pair.to_a
        with pytest.raises(BrokenPipeError):
            near.send(b"more")
        assert far.send(b"bye") == 3
        far.close()
        assert near.recv_into(room := bytearray(9)) == 3 and room[:3] == b"bye" and near.recv(1) == b""
    with pytest.raises(weftline.ClosedError):
        near.recv(1)
    with pytest.raises(ConnectionRefusedError):
        pair.a.open_stream(pair.to_b, 80)


def test_writer_waits_for_a_reader_that_is_behind(pair: Pair) -> None:
    with (
        pair.b.listen_for_streams(1),
        pair.a.open_stream(pair.to_b, 1) as stream,
        pytest.raises(TimeoutError),
    ):
        stream.sendall(bytes(64 * LONG), timeout=0.1)


def reverse(server: weftline.Server) -> int:
    served = 0
    for request in server:
        request.reply(request.header.upper(), request.read()[::-1])
        served += 1
    return served


def test_calls_are_served_by_several_threads(pair: Pair, threads: ThreadPoolExecutor) -> None:
    bodies = [pattern(nbytes).tobytes() for nbytes in (0, 1, 5000, LONG)] * 3
    with pair.b.serve(1) as server:
        workers = [threads.submit(reverse, server) for _ in range(3)]
        replies = threads.map(lambda body: pair.a.call(pair.to_b, 1, b"flip", body, timeout=PATIENCE), bodies)
        assert list(replies) == [(b"FLIP", body[::-1]) for body in bodies]
        room = np.zeros(LONG + 1, np.uint8)
        assert pair.a.call(pair.to_b, 1, b"", bodies[3], into=room) == (b"", LONG)
        assert room[:LONG].tobytes() == bodies[3][::-1]
        with pytest.raises(weftline.InvalidError, match="max_len"):
            pair.a.call(pair.to_b, 1, b"", bodies[3], max_len=LONG - 1)
    assert sum(worker.result(PATIENCE) for worker in workers) == len(bodies) + 2
    with pytest.raises(weftline.ConnectError):
        pair.a.call(pair.to_b, 1, b"")


def test_failures_reach_the_caller(pair: Pair, threads: ThreadPoolExecutor) -> None:
    with pair.b.serve(1) as server:
        calling = threads.submit(pair.a.call, pair.to_b, 1, b"")
        request = server.recv(timeout=PATIENCE)
        with pytest.raises(weftline.InvalidError, match="limit is 4096"):
            request.reply(bytes(4097))
        request.fail("no such model")
        with pytest.raises(weftline.CallFailedError, match="no such model"):
            calling.result(PATIENCE)
        with pytest.raises(weftline.InvalidError, match="answered already"):
            request.reply(b"")

        calling = threads.submit(pair.a.call, pair.to_b, 1, b"")
        server.recv(timeout=PATIENCE)
        assert isinstance(calling.exception(PATIENCE), weftline.CallFailedError)


def test_server_knows_the_deadline_and_one_way_calls(pair: Pair, threads: ThreadPoolExecutor) -> None:
    with pair.b.serve(1) as server:
        pair.a.call_one_way(pair.to_b, 1, b"log", b"line")
        request = server.recv(timeout=PATIENCE)
        assert (request.one_way, request.time_left, request.peer, request.nbytes) == (
            True,
            None,
            pair.to_a,
            4,
        )
        assert request.read_into(room := bytearray(4)) == 4 and room == b"line"

        calling = threads.submit(pair.a.call, pair.to_b, 1, b"", timeout=1000)
        request = server.recv(timeout=PATIENCE)
        assert request.time_left and 900 < request.time_left <= 1000
        request.reply(b"in time")
        assert calling.result(PATIENCE) == (b"in time", b"")
        with pytest.raises(weftline.TimedOutError):
            pair.a.call(pair.to_b, 1, b"", timeout=0.01)
