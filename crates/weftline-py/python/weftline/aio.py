"""Weftline for asyncio: the calls of `weftline.Endpoint`, as coroutines where they would wait.

They take no timeout, since each can be cancelled: use `asyncio.timeout`. A cancelled call has let go of
its buffer, and a cancelled receive loses nothing.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self, cast, overload

from . import _native
from ._errors import ClosedError, Error, TimedOutError
from ._loop import Driver
from ._native import Address, Departure, Envelope, Grant, Key, Keys, Notification, PathChange, Peer, Region
from ._types import Buffer, Pages, Pieces, Until, Word

__all__ = ["Endpoint", "Listener", "Plan", "Request", "Server", "Stream", "StreamListener"]


class _Handle:
    def __init__(self, native: Any, run: Callable[[_native.Operation], Awaitable[Any]]) -> None:
        self._native = native
        self._run = run


class _Closable(_Handle):
    def close(self) -> None:
        """Closes it. It never waits."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


class Listener(_Closable):
    """See `weftline.Listener`."""

    @property
    def port(self) -> int:
        """The port, which the system chose if it was given 0."""
        return cast(int, self._native.port)

    async def accept(self) -> Peer:
        """Waits for the next peer to come in. Its messages can be received either way."""
        return cast(Peer, await self._run(self._native.accept()))


class Stream(_Closable):
    """See `weftline.Stream`."""

    @property
    def peer(self) -> Peer:
        """Who is at the other end."""
        return cast(Peer, self._native.peer)

    async def send(self, buffer: Buffer) -> int:
        """Writes at least one byte, and returns how many."""
        return cast(int, await self._run(self._native.send(buffer)))

    async def sendall(self, buffer: Buffer) -> None:
        """Writes every byte. After a failure, some may have been written."""
        await self._run(self._native.sendall(buffer))

    async def recv(self, max_len: int) -> bytes:
        """Reads from 1 to `max_len` bytes, or none at the stream's end."""
        return cast(bytes, await self._run(self._native.recv(max_len)))

    async def recv_into(self, buffer: Buffer) -> int:
        """As `recv`, into the start of `buffer`. Returns how many."""
        return cast(int, await self._run(self._native.recv_into(buffer)))

    def shutdown(self, how: int) -> None:
        """Ends one direction or both: `how` is socket.SHUT_RD, SHUT_WR or SHUT_RDWR."""
        self._native.shutdown(how)


class StreamListener(_Closable):
    """See `weftline.StreamListener`."""

    async def accept(self) -> Stream:
        """Waits for the next stream."""
        return Stream(await self._run(self._native.accept()), self._run)


class Request(_Handle):
    """See `weftline.Request`."""

    @property
    def peer(self) -> Peer:
        """Who called."""
        return cast(Peer, self._native.peer)

    @property
    def header(self) -> bytes:
        """What the caller gave as the header."""
        return cast(bytes, self._native.header)

    @property
    def nbytes(self) -> int:
        """The length of the body."""
        return cast(int, self._native.nbytes)

    @property
    def one_way(self) -> bool:
        """Whether the caller wants no reply."""
        return cast(bool, self._native.one_way)

    @property
    def time_left(self) -> float | None:
        """The seconds until the caller gives up, if that is within an hour of its call."""
        return cast(float | None, self._native.time_left)

    @property
    def cancelled(self) -> bool:
        """Whether the caller has given up or gone."""
        return cast(bool, self._native.cancelled)

    async def read(self, *, max_len: int = 1 << 30) -> bytes:
        """The body, as new bytes. A long one can be read only once."""
        return cast(bytes, await self._run(self._native.read(max_len=max_len)))

    async def read_into(self, buffer: Buffer) -> int:
        """Moves the body to the start of `buffer`, and returns its length."""
        return cast(int, await self._run(self._native.read_into(buffer)))

    async def reply(self, header: Buffer, body: Buffer | None = None) -> None:
        """Answers. A long body is not copied, so this ends once the caller has read it, or has gone."""
        await self._run(self._native.reply(header, body))

    def fail(self, reason: str) -> None:
        """Has the caller raise CallFailedError, with this reason."""
        self._native.fail(reason)


class Server(_Closable):
    """See `weftline.Server`. Iterate with `async for`."""

    async def recv(self) -> Request:
        """Waits for the next request. Any number may wait, and each request goes to one."""
        return Request(await self._run(self._native.recv()), self._run)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Request:
        with contextlib.suppress(ClosedError):
            return await self.recv()
        raise StopAsyncIteration


class Plan(_Handle):
    """See `weftline.Plan`."""

    async def put(
        self,
        to: Peer,
        keys: Key | Keys | Sequence[Key],
        local: Pages | None = None,
        remote: Pages | None = None,
        *,
        notify: int | None = None,
        stream: int = 0,
    ) -> None:
        """Writes the pieces, and ends once all are visible. With `notify`, the peer is then told once."""
        await self._run(self._native.put(to, keys, local, remote, notify=notify, stream=stream))

    async def get(
        self,
        source: Peer,
        keys: Key | Keys | Sequence[Key],
        local: Pages | None = None,
        remote: Pages | None = None,
        *,
        stream: int = 0,
    ) -> None:
        """Fills the pieces from a peer's regions."""
        await self._run(self._native.get(source, keys, local, remote, stream=stream))


class Endpoint(_Handle):
    """See `weftline.Endpoint`."""

    blocking: _native.Endpoint
    """The same endpoint, for threads. Peers, keys and regions are good for both."""

    def __init__(self, **settings: object) -> None:
        """Opens one. Keywords override the WEFTLINE_* variables, as in `links="tcp"`."""
        self.blocking = _native.Endpoint(**settings)
        driver = Driver(self.blocking)
        super().__init__(driver.native, driver.run)

    async def close(self) -> None:
        """Delivers what has been sent, and closes. Calls that wait raise ClosedError."""
        await asyncio.to_thread(self.blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, _value: object, _traceback: object, /) -> None:
        # A failure to deliver does not hide the exception that ended the block.
        with contextlib.suppress(Error) if kind else contextlib.nullcontext():
            await self.close()

    @property
    def address(self) -> Address:
        """What a peer needs to reach it."""
        return self.blocking.address

    def peer(self, address: Address) -> Peer:
        """The peer at an address. Nothing is sent until it is used."""
        return self.blocking.peer(address)

    def register(self, buffer: Buffer, rights: str = "rw") -> Region:
        """Opens memory to peers, to read (r), write (w) or run atomics on (a)."""
        return self.blocking.register(buffer, rights)

    def allocate(self, nbytes: int, rights: str = "rw") -> Region:
        """Allocates zeros and opens them to peers. Those on this host map them, which is quickest."""
        return self.blocking.allocate(nbytes, rights)

    def grant(self, regions: Region | Sequence[Region], rights: str = "w") -> Grant:
        """New keys to some of our regions, with some of their rights, for one request."""
        return self.blocking.grant(regions, rights)

    def prepare(self, buffers: Buffer, *, page_bytes: int = 0, pieces: Pieces | None = None) -> Plan:
        """Prepares transfers between a list of buffers or regions, and a peer's regions."""
        return Plan(self._native.prepare(buffers, page_bytes=page_bytes, pieces=pieces), self._run)

    def listen(self, at: str, *, key: bytes | None = None) -> Listener:
        """Listens at "host:port" for peers that hold `key`, or else the one in WEFTLINE_KEY_FILE."""
        return Listener(self._native.listen(at, key=key), self._run)

    def listen_for_streams(self, port: int) -> StreamListener:
        """Listens for streams at one of the endpoint's own ports."""
        return StreamListener(self._native.listen_for_streams(port), self._run)

    def serve(self, port: int) -> Server:
        """Starts taking calls at one of the endpoint's own ports."""
        return Server(self._native.serve(port), self._run)

    async def departure(self) -> Departure:
        """Waits until a peer has gone."""
        return cast(Departure, await self._run(self._native.departure()))

    async def path_change(self) -> PathChange:
        """Waits for the oldest news of any peer's paths that has not been taken."""
        return cast(PathChange, await self._run(self._native.path_change()))

    async def connect(self, to: str, *, key: bytes | None = None) -> Peer:
        """Connects to whoever listens at "host:port" with the same key, on the best link that they have."""
        # Looking up a name blocks.
        connecting = await asyncio.to_thread(self._native.connect, to, key=key)
        return cast(Peer, await self._run(connecting))

    async def send(
        self, to: Peer, tag: int, buffer: Buffer, *, data: int | None = None, until: Until = "buffered"
    ) -> None:
        """Sends a message, with 64 bits of `data` if given. A long one is sent once it has been received."""
        await self._run(self._native.send(to, tag, buffer, data=data, until=until))

    async def recv(
        self,
        tag: int | None = None,
        *,
        source: Peer | None = None,
        mask: int | None = None,
        max_len: int = 1 << 30,
    ) -> tuple[bytes, Envelope]:
        """Receives the oldest message that matches, as new bytes. `None` matches any tag, or anyone."""
        return cast(
            tuple[bytes, Envelope],
            await self._run(self._native.recv(tag, source=source, mask=mask, max_len=max_len)),
        )

    async def recv_into(
        self, buffer: Buffer, tag: int | None = None, *, source: Peer | None = None, mask: int | None = None
    ) -> Envelope:
        """As `recv`, straight into the start of `buffer`."""
        return cast(Envelope, await self._run(self._native.recv_into(buffer, tag, source=source, mask=mask)))

    async def sendrecv(
        self,
        to: Peer,
        tag: int,
        buffer: Buffer,
        *,
        into: Buffer | None = None,
        source: Peer | None = None,
        recv_tag: int | None = None,
        max_len: int = 1 << 30,
    ) -> Any:
        """Sends and receives at once. It returns what `recv` does, or with `into` what `recv_into` does."""
        return await self._run(
            self._native.sendrecv(to, tag, buffer, into=into, source=source, recv_tag=recv_tag, max_len=max_len)
        )

    async def send_tensors(self, to: Peer, tag: int, tensors: object) -> None:
        """Sends a tensor or an array, or nested dicts and lists of them and of numbers and strings."""
        await self._run(self._native.send_tensors(to, tag, tensors))

    async def recv_tensors(
        self,
        tag: int | None = None,
        *,
        source: Peer | None = None,
        mask: int | None = None,
        into: object = None,
        device: object = None,
        max_len: int = 1 << 30,
    ) -> tuple[Any, Envelope]:
        """Receives what `send_tensors` sent: into new memory, on PyTorch's `device` if given, or into given tensors."""
        receiving = self._native.recv_tensors(tag, source=source, mask=mask, into=into, device=device, max_len=max_len)
        return cast(tuple[Any, Envelope], await self._run(receiving))

    async def probe(
        self, tag: int | None = None, *, source: Peer | None = None, mask: int | None = None
    ) -> Envelope:
        """Waits for a message that `recv` would take, and leaves it."""
        return cast(Envelope, await self._run(self._native.probe(tag, source=source, mask=mask)))

    async def put(
        self,
        to: Peer,
        key: Key,
        buffer: Buffer,
        *,
        offset: int = 0,
        pieces: Pieces | None = None,
        notify: int | None = None,
    ) -> None:
        """Writes to a peer's region, and ends once that is visible. With `notify`, the peer is then told."""
        await self._run(self._native.put(to, key, buffer, offset=offset, pieces=pieces, notify=notify))

    async def get(
        self, source: Peer, key: Key, buffer: Buffer, *, offset: int = 0, pieces: Pieces | None = None
    ) -> None:
        """Fills `buffer`, or pieces of it, from a peer's region."""
        await self._run(self._native.get(source, key, buffer, offset=offset, pieces=pieces))

    async def fetch_add(self, at: Peer, key: Key, value: int, *, offset: int = 0, dtype: Word = "int64") -> int:
        """Adds to an integer in a peer's region, wrapping, and returns what it was."""
        return cast(int, await self._run(self._native.fetch_add(at, key, value, offset=offset, dtype=dtype)))

    async def swap(self, at: Peer, key: Key, value: int, *, offset: int = 0, dtype: Word = "int64") -> int:
        """Replaces an integer, and returns what it was."""
        return cast(int, await self._run(self._native.swap(at, key, value, offset=offset, dtype=dtype)))

    async def compare_swap(
        self, at: Peer, key: Key, expected: int, new: int, *, offset: int = 0, dtype: Word = "int64"
    ) -> int:
        """Replaces an integer if it is `expected`, and returns what it was."""
        return cast(int, await self._run(self._native.compare_swap(at, key, expected, new, offset=offset, dtype=dtype)))

    async def notification(self, data: int | None = None, *, source: Peer | None = None) -> Notification:
        """Waits until a put with `notify` is visible here: with this value and from this peer, if given."""
        return cast(Notification, await self._run(self._native.notification(data, source=source)))

    async def open_stream(self, to: Peer, port: int) -> Stream:
        """Opens a stream to the listener at a port of a peer."""
        return Stream(await self._run(self._native.open_stream(to, port)), self._run)

    async def call_one_way(self, to: Peer, port: int, header: Buffer, body: Buffer | None = None) -> None:
        """Makes a call that has no reply. If the port has no server, it is dropped there."""
        await self._run(self._native.call_one_way(to, port, header, body))

    @overload
    async def call(
        self,
        to: Peer,
        port: int,
        header: Buffer,
        body: Buffer | None = None,
        *,
        into: None = None,
        max_len: int = 1 << 30,
        timeout: float | None = None,
    ) -> tuple[bytes, bytes]: ...

    @overload
    async def call(
        self,
        to: Peer,
        port: int,
        header: Buffer,
        body: Buffer | None = None,
        *,
        into: Buffer,
        max_len: int = 1 << 30,
        timeout: float | None = None,
    ) -> tuple[bytes, Any]: ...

    async def call(
        self,
        to: Peer,
        port: int,
        header: Buffer,
        body: Buffer | None = None,
        *,
        into: Buffer | None = None,
        max_len: int = 1 << 30,
        timeout: float | None = None,
    ) -> tuple[bytes, Any]:
        """Makes a call. Unlike `asyncio.timeout`, its `timeout` is told to the server."""
        calling = self._native.call(to, port, header, body, into=into, max_len=max_len, timeout=timeout)
        try:
            async with asyncio.timeout(timeout):
                return cast(tuple[bytes, Any], await self._run(calling))
        except TimeoutError:
            raise TimedOutError("the operation timed out") from None
