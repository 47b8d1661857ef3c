import asyncio
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np
import pytest

import weftline
from support import IS_WINDOWS, LONG, PATIENCE, pattern
from weftline import aio


class Pair(NamedTuple):
    a: aio.Endpoint
    b: aio.Endpoint
    to_a: weftline.Peer
    to_b: weftline.Peer


def on_a_loop(test: Callable[[Pair], Awaitable[None]]) -> Callable[[str], None]:
    async def main(link: str) -> None:
        async with asyncio.timeout(PATIENCE), aio.Endpoint(links=link) as a, aio.Endpoint(links=link) as b:
            await test(Pair(a, b, b.peer(a.address), a.peer(b.address)))

    def run(link: str) -> None:
        asyncio.run(main(link))

    return run


@on_a_loop
async def test_many_messages_are_in_flight(pair: Pair) -> None:
    sent = [pattern(nbytes, tag) for tag, nbytes in enumerate([0, 8, 5000, LONG] * 5)]
    rooms = [np.zeros_like(values) for values in sent]
    async with asyncio.TaskGroup() as tasks:
        for tag, room in reversed(list(enumerate(rooms))):
            tasks.create_task(pair.b.recv_into(room, tag))
        for tag, values in enumerate(sent):
            tasks.create_task(pair.a.send(pair.to_b, tag, values))
    assert all(map(np.array_equal, rooms, sent))


@on_a_loop
async def test_cancelled_receive_gives_back_a_message_that_it_had_matched(pair: Pair) -> None:
    room = bytearray(5)
    receiving = asyncio.create_task(pair.b.recv_into(room, 1))
    await asyncio.sleep(0)
    pair.a.blocking.send(pair.to_b, 1, b"first", until="matched")
    pair.a.blocking.send(pair.to_b, 1, b"later", until="delivered")
    receiving.cancel()
    await asyncio.wait([receiving])
    room.clear()
    assert [(await pair.b.recv(1))[0] for _ in range(2)] == [b"first", b"later"]


@on_a_loop
async def test_cancelled_send_lets_go_of_its_buffer(pair: Pair) -> None:
    sending = asyncio.create_task(pair.a.send(pair.to_b, 1, long := bytearray(LONG)))
    assert (await pair.b.probe(1)).nbytes == LONG
    sending.cancel()
    await asyncio.wait([sending])
    long.clear()
    await pair.a.send(pair.to_b, 2, b"next")
    assert (await pair.b.recv(2))[0] == b"next"


@on_a_loop
async def test_remote_memory(pair: Pair) -> None:
    with pair.b.register(memory := np.zeros(2, np.int64), "rwa") as region:
        waiting = asyncio.create_task(pair.b.notification())
        await pair.a.put(pair.to_b, region.key, np.array([5]), pieces=np.array([[0, 8, 8]]), notify=3)
        assert (await waiting).data == 3
        olds = await asyncio.gather(*(pair.a.fetch_add(pair.to_b, region.key, 1) for _ in range(20)))
        assert await pair.a.swap(pair.to_b, region.key, 1) == 20 and sorted(olds) == list(range(20))
        assert await pair.a.compare_swap(pair.to_b, region.key, 1, 2) == 1
        await pair.a.get(pair.to_b, region.key, back := np.zeros(2, np.int64))
        assert back.tolist() == memory.tolist() == [2, 5]


@on_a_loop
async def test_stream_between_peers_that_met_at_a_port(pair: Pair) -> None:
    async def write(stream: aio.Stream) -> None:
        await stream.sendall(sent)
        stream.shutdown(socket.SHUT_WR)

    sent, got = pattern(9 * LONG).tobytes(), bytearray()
    with pair.b.listen("127.0.0.1:0", key=b"key") as door, pair.b.listen_for_streams(80) as listener:
        peer = await pair.a.connect(f"127.0.0.1:{door.port}", key=b"key")
        assert await door.accept() == pair.to_a
        with await pair.a.open_stream(peer, 80) as near, await listener.accept() as far:
            writing = asyncio.create_task(write(near))
            while more := await far.recv(LONG):
                got += more
            await writing
            assert await far.send(b"ok") == await near.recv_into(bytearray(9)) == 2
    assert got == sent


@on_a_loop
async def test_calls_are_answered_in_any_order_and_can_be_cancelled(pair: Pair) -> None:
    with pair.b.serve(1) as server:
        calls = [
            asyncio.create_task(pair.a.call(pair.to_b, 1, bytes([n]), pattern(LONG, n))) for n in range(4)
        ]
        dropped, *requests = [await server.recv() for _ in calls]
        calls[0].cancel()
        for request in reversed(requests):
            await request.reply(request.header, await request.read())
        assert await asyncio.gather(*calls[1:]) == [
            (bytes([n]), pattern(LONG, n).tobytes()) for n in (1, 2, 3)
        ]
        while not dropped.cancelled:
            await asyncio.sleep(0.001)
        with pytest.raises(weftline.Error):
            await dropped.read()
        await pair.a.call_one_way(pair.to_b, 1, b"last")
        assert (await anext(server)).header == b"last"
        with pytest.raises(weftline.TimedOutError):
            await pair.a.call(pair.to_b, 1, b"", timeout=0.01)
    assert [request async for request in server] == []


@on_a_loop
async def test_waiting_uses_no_processor_and_closing_ends_it(pair: Pair) -> None:
    await pair.a.send(pair.to_b, 1, b"", until="delivered")
    waiting = asyncio.create_task(pair.a.recv(2))
    before = time.thread_time()
    await asyncio.sleep(0.3)
    assert time.thread_time() - before < 0.03
    await pair.a.close()
    with pytest.raises(weftline.ClosedError):
        await waiting
    assert (await pair.b.departure()).peer == pair.to_a


def test_endpoint_serves_one_loop_after_another_and_leaks_no_descriptor() -> None:
    async def once() -> bytes:
        receiving = asyncio.create_task(endpoint.recv(1))
        await asyncio.sleep(0.001)
        await asyncio.to_thread(endpoint.blocking.send, endpoint.peer(endpoint.address), 1, b"hi")
        return (await asyncio.wait_for(receiving, PATIENCE))[0]

    def held() -> int:
        return threading.active_count() if IS_WINDOWS else len(os.listdir("/proc/self/fd"))

    endpoint = aio.Endpoint()
    asyncio.run(once())
    before = held()
    assert [asyncio.run(once()) for _ in range(20)] == [b"hi"] * 20
    deadline = time.monotonic() + PATIENCE
    while held() > before + 1:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    endpoint.blocking.close()
