from collections.abc import Iterable, Iterator, Sequence
from types import GenericAlias
from typing import Any, Generic, Self, final, overload

from typing_extensions import TypeVar

from ._types import Buffer, Pages, Pieces, Until, Word

_T = TypeVar("_T")
_T_co = TypeVar("_T_co", covariant=True, default=int | None)

__version__: str

@final
class Address:
    """All that a peer needs to reach an endpoint. It pickles, and holds a secret that repr() hides."""

    def __new__(cls, value: str | bytes) -> Self:
        """The address whose str() or bytes() this is."""

    def __bytes__(self) -> bytes: ...

@final
class Peer:
    """One endpoint's name for another. It can be compared, and be a key in a dict."""

@final
class Key:
    """What a peer needs to use a region. It pickles, and int() gives the number that C and Rust use."""

    def __new__(cls, value: int) -> Self: ...
    def __int__(self) -> int: ...

@final
class Keys:
    """A grant's keys. They pickle, and a plan reads them sooner than a list."""

    def __new__(cls, values: Sequence[int]) -> Self: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Key: ...
    def __iter__(self) -> Iterator[Key]: ...

@final
class Envelope:
    """What is known of a message."""

    @property
    def peer(self) -> Peer:
        """Its sender."""

    @property
    def tag(self) -> int:
        """Its tag."""

    @property
    def data(self) -> int | None:
        """Its immediate data, if the sender gave any."""

    @property
    def nbytes(self) -> int:
        """Its true length, even if it was truncated."""

@final
class Notification:
    """A put with `notify` has become visible in one of our regions."""

    @property
    def peer(self) -> Peer:
        """Who made it."""

    @property
    def data(self) -> int:
        """The value of `notify`."""

    @property
    def key(self) -> Key:
        """The region's key."""

    @property
    def offset(self) -> int:
        """Where it, or its first piece, starts."""

    @property
    def nbytes(self) -> int:
        """Its length."""

@final
class Departure:
    """A peer has gone, and its pending operations have failed."""

    @property
    def peer(self) -> Peer:
        """Which one."""

    @property
    def orderly(self) -> bool:
        """Whether either side closed on purpose."""

    @property
    def reason(self) -> str:
        """What happened."""

@final
class PathChange:
    """News of one path to one peer."""

    @property
    def peer(self) -> Peer:
        """Whom the path leads to."""

    @property
    def link(self) -> str:
        """Its link, such as tcp."""

    @property
    def route(self) -> str:
        """Its two ends, for people."""

    @property
    def change(self) -> str:
        """What happened: up, leads, stalled, healed or down."""

    @property
    def reason(self) -> str:
        """Why it stalled or died. Otherwise empty."""

@final
class Endpoint:
    """A process's way to every peer. Any number of threads may use it at once.

    A `timeout` is in seconds. A call that runs out of time is cancelled, and raises TimedOutError.
    """

    def __new__(cls, **settings: object) -> Self:
        """Opens one. Keywords override the WEFTLINE_* variables, as in `links="tcp"`."""

    def close(self) -> None:
        """Delivers what has been sent, and closes. Calls that wait raise ClosedError."""

    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, _value: object, _traceback: object, /) -> None: ...
    def _deferred(self) -> Endpoint: ...
    @property
    def address(self) -> Address:
        """What a peer needs to reach it."""

    def peer(self, address: Address) -> Peer:
        """The peer at an address. Nothing is sent until it is used."""

    def peers(self) -> list[Peer]:
        """The peers that it has been given or has heard from."""

    def address_of(self, peer: Peer) -> Address | None:
        """A peer's address, unless it left long ago."""

    def links(self, peer: Peer) -> list[str]:
        """The links that now reach a peer, best first."""

    def metrics(self) -> str:
        """Its counters and the depths of its queues, in the text format that Prometheus scrapes."""

    def disconnect(self, peer: Peer) -> None:
        """Closes the channel to one peer, once what is pending has been delivered.

        Operations on the peer then fail, until either side asks for the other again with `peer` or `connect`.
        """

    def counters(self, peer: Peer | None = None, *, link: str | None = None) -> dict[str, int]:
        """Messages and bytes sent and received, and failovers: with one peer or all, on one link or all."""

    def listen(self, at: str, *, key: bytes | None = None) -> Listener:
        """Listens at "host:port" for peers that hold `key`, or else the one in WEFTLINE_KEY_FILE."""

    def register(self, buffer: Buffer, rights: str = "rw") -> Region:
        """Opens memory to peers, to read (r), write (w) or run atomics on (a)."""

    def allocate(self, nbytes: int, rights: str = "rw") -> Region:
        """Allocates zeros and opens them to peers. Those on this host map them, which is quickest."""

    def listen_for_streams(self, port: int) -> StreamListener:
        """Listens for streams at one of the endpoint's own ports."""

    def serve(self, port: int) -> Server:
        """Starts taking calls at one of the endpoint's own ports."""

    def departure(self, *, timeout: float | None = None) -> Departure:
        """Waits until a peer has gone."""

    def path_change(self, *, timeout: float | None = None) -> PathChange:
        """Waits for the oldest news of any peer's paths that has not been taken."""

    def connect(self, to: str, *, key: bytes | None = None, timeout: float | None = None) -> Peer:
        """Connects to whoever listens at "host:port" with the same key, on the best link that they have."""

    def send(
        self,
        to: Peer,
        tag: int,
        buffer: Buffer,
        *,
        data: int | None = None,
        until: Until = "buffered",
        timeout: float | None = None,
    ) -> None:
        """Sends a buffer, or a list of them end to end, with 64 bits of `data` if given.

        A long message is sent once it has been received.
        """

    def recv(
        self,
        tag: int | None = None,
        *,
        source: Peer | None = None,
        mask: int | None = None,
        max_len: int = 1 << 30,
        timeout: float | None = None,
    ) -> tuple[bytes, Envelope]:
        """Receives the oldest message that matches, as new bytes. `None` matches any tag, or anyone."""

    def recv_into(
        self,
        buffer: Buffer,
        tag: int | None = None,
        *,
        source: Peer | None = None,
        mask: int | None = None,
        timeout: float | None = None,
    ) -> Envelope:
        """As `recv`, straight into the start of `buffer`, or of a list of them."""

    def isend(
        self, to: Peer, tag: int, buffer: Buffer, *, data: int | None = None, until: Until = "buffered"
    ) -> Handle[None]:
        """Starts a `send`."""

    def irecv(
        self, tag: int | None = None, *, source: Peer | None = None, mask: int | None = None, max_len: int = 1 << 30
    ) -> Handle[tuple[bytes, Envelope]]:
        """Starts a `recv`."""

    def irecv_into(
        self, buffer: Buffer, tag: int | None = None, *, source: Peer | None = None, mask: int | None = None
    ) -> Handle[Envelope]:
        """Starts a `recv_into`."""

    @overload
    def sendrecv(
        self,
        to: Peer,
        tag: int,
        buffer: Buffer,
        *,
        into: None = None,
        source: Peer | None = None,
        recv_tag: int | None = None,
        max_len: int = 1 << 30,
        timeout: float | None = None,
    ) -> tuple[bytes, Envelope]:
        """Sends and receives at once. Unless they are given, `source` is `to` and `recv_tag` is `tag`."""

    @overload
    def sendrecv(
        self,
        to: Peer,
        tag: int,
        buffer: Buffer,
        *,
        into: Buffer,
        source: Peer | None = None,
        recv_tag: int | None = None,
        max_len: int = 1 << 30,
        timeout: float | None = None,
    ) -> Any:
        """Receives straight into `into`, and returns only the envelope."""

    def send_tensors(self, to: Peer, tag: int, tensors: object, *, timeout: float | None = None) -> None:
        """Sends a tensor or an array, or nested dicts and lists of them and of numbers and strings."""

    def isend_tensors(self, to: Peer, tag: int, tensors: object) -> Handle[None]:
        """Starts a `send_tensors`."""

    def irecv_tensors(
        self,
        tag: int | None = None,
        *,
        source: Peer | None = None,
        mask: int | None = None,
        into: object = None,
        device: object = None,
        max_len: int = 1 << 30,
    ) -> Handle[tuple[Any, Envelope]]:
        """Starts a `recv_tensors`. It asks for the bytes at the first `done()` or wait after the message has come."""

    def recv_tensors(
        self,
        tag: int | None = None,
        *,
        source: Peer | None = None,
        mask: int | None = None,
        into: object = None,
        device: object = None,
        max_len: int = 1 << 30,
        timeout: float | None = None,
    ) -> tuple[Any, Envelope]:
        """Receives what `send_tensors` sent: into new memory, on PyTorch's `device` if given, or into given tensors.

        If those differ in name, type or shape, it raises InvalidError, and the message still waits.
        """

    def probe(
        self,
        tag: int | None = None,
        *,
        source: Peer | None = None,
        mask: int | None = None,
        timeout: float | None = None,
    ) -> Envelope:
        """Waits for a message that `recv` would take, and leaves it."""

    def put(
        self,
        to: Peer,
        key: Key,
        buffer: Buffer,
        *,
        offset: int = 0,
        pieces: Pieces | None = None,
        notify: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Writes to a peer's region, and ends once that is visible. With `notify`, the peer is then told."""

    def get(
        self,
        source: Peer,
        key: Key,
        buffer: Buffer,
        *,
        offset: int = 0,
        pieces: Pieces | None = None,
        timeout: float | None = None,
    ) -> None:
        """Fills `buffer`, or pieces of it, from a peer's region."""

    def iput(
        self,
        to: Peer,
        key: Key,
        buffer: Buffer,
        *,
        offset: int = 0,
        pieces: Pieces | None = None,
        notify: int | None = None,
    ) -> Handle[None]:
        """Starts a `put`."""

    def iget(
        self, source: Peer, key: Key, buffer: Buffer, *, offset: int = 0, pieces: Pieces | None = None
    ) -> Handle[None]:
        """Starts a `get`."""

    def prepare(self, buffers: Buffer, *, page_bytes: int = 0, pieces: Pieces | None = None) -> Plan:
        """Prepares transfers between a list of buffers or regions, and a peer's regions.

        Each row of `pieces` has a buffer's index, a local offset, a key's index, a remote offset and a length. With
        none, the plan has one whole page of each buffer, under a key for each.
        """

    def grant(self, regions: Region | Sequence[Region], rights: str = "w") -> Grant:
        """New keys to some of our regions, with some of their rights, for one request."""

    def fetch_add(
        self, at: Peer, key: Key, value: int, *, offset: int = 0, dtype: Word = "int64", timeout: float | None = None
    ) -> int:
        """Adds to an integer in a peer's region, wrapping, and returns what it was."""

    def swap(
        self, at: Peer, key: Key, value: int, *, offset: int = 0, dtype: Word = "int64", timeout: float | None = None
    ) -> int:
        """Replaces an integer, and returns what it was."""

    def compare_swap(
        self,
        at: Peer,
        key: Key,
        expected: int,
        new: int,
        *,
        offset: int = 0,
        dtype: Word = "int64",
        timeout: float | None = None,
    ) -> int:
        """Replaces an integer if it is `expected`, and returns what it was."""

    def notification(
        self, data: int | None = None, *, source: Peer | None = None, timeout: float | None = None
    ) -> Notification:
        """Waits until a put with `notify` is visible in one of our regions: with this value and from this peer, if given.

        With a peer, it raises PeerFailedError once that has gone.
        """

    def poll_notification(self, data: int | None = None, *, source: Peer | None = None) -> Notification | None:
        """As `notification`, without waiting."""

    def open_stream(self, to: Peer, port: int, *, timeout: float | None = None) -> Stream:
        """Opens a stream to the listener at a port of a peer."""

    def call_one_way(
        self, to: Peer, port: int, header: Buffer, body: Buffer | None = None, *, timeout: float | None = None
    ) -> None:
        """Makes a call that has no reply. If the port has no server, it is dropped there."""

    @overload
    def call(
        self,
        to: Peer,
        port: int,
        header: Buffer,
        body: Buffer | None = None,
        *,
        into: None = None,
        max_len: int = 1 << 30,
        timeout: float | None = None,
    ) -> tuple[bytes, bytes]:
        """Makes a call, and returns the reply's header and body. The server is told the time limit."""

    @overload
    def call(
        self,
        to: Peer,
        port: int,
        header: Buffer,
        body: Buffer | None = None,
        *,
        into: Buffer,
        max_len: int = 1 << 30,
        timeout: float | None = None,
    ) -> tuple[bytes, Any]:
        """Moves the reply's body straight to `into`, and returns its length in its place."""

@final
class Listener:
    """A TCP port on which peers that hold the key are let in."""

    @property
    def port(self) -> int:
        """The port, which the system chose if it was given 0."""

    def accept(self, *, timeout: float | None = None) -> Peer:
        """Waits for the next peer to come in. Its messages can be received either way."""

    def close(self) -> None:
        """Stops listening. Peers that came in stay."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Region:
    """Memory that is open to peers until this is closed or collected. An allocated one is a buffer."""

    @property
    def key(self) -> Key:
        """What a peer needs to use it."""

    @property
    def nbytes(self) -> int:
        """Its length."""

    def __buffer__(self, flags: int, /) -> memoryview: ...
    def close(self) -> None:
        """Closes it to peers. Arrays over it stay good."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Grant:
    """Keys to some regions, until this is revoked or collected."""

    @property
    def keys(self) -> Keys:
        """What a peer needs: one key for each region, in their order."""

    @property
    def key(self) -> Key:
        """The first of them."""

    def revoke(self) -> None:
        """Once this returns, no byte is written through its keys, and its notifications that were not taken are gone."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Plan:
    """Transfers that have been prepared. It keeps its buffers, and can run any number at once, with any peer.

    With page numbers, every piece is moved once for each pair: from `local[i]` pages further in our buffer, and
    `remote[i]` pages further in the peer's region. Buffers on a GPU wait for the work now queued on `stream`, which is
    a CUDA or HIP stream's handle.
    """

    def put(
        self,
        to: Peer,
        keys: Key | Keys | Sequence[Key],
        local: Pages | None = None,
        remote: Pages | None = None,
        *,
        notify: int | None = None,
        stream: int = 0,
        timeout: float | None = None,
    ) -> None:
        """Writes the pieces, and ends once all are visible. With `notify`, the peer is then told once."""

    def get(
        self,
        source: Peer,
        keys: Key | Keys | Sequence[Key],
        local: Pages | None = None,
        remote: Pages | None = None,
        *,
        stream: int = 0,
        timeout: float | None = None,
    ) -> None:
        """Fills the pieces from a peer's regions."""

    def iput(
        self,
        to: Peer,
        keys: Key | Keys | Sequence[Key],
        local: Pages | None = None,
        remote: Pages | None = None,
        *,
        notify: int | None = None,
        stream: int = 0,
    ) -> Handle[None]:
        """Starts a `put`. It moves no bytes itself, and the page numbers may be reused at once."""

    def iget(
        self,
        source: Peer,
        keys: Key | Keys | Sequence[Key],
        local: Pages | None = None,
        remote: Pages | None = None,
        *,
        stream: int = 0,
    ) -> Handle[None]:
        """Starts a `get`."""

@final
class StreamListener:
    """Takes the streams that peers open to one port."""

    def accept(self, *, timeout: float | None = None) -> Stream:
        """Waits for the next stream."""

    def close(self) -> None:
        """Stops listening. Streams that were accepted stay."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Stream:
    """One end of an ordered stream of bytes, with the calls of a socket."""

    @property
    def peer(self) -> Peer:
        """Who is at the other end."""

    def send(self, buffer: Buffer, *, timeout: float | None = None) -> int:
        """Writes at least one byte, and returns how many."""

    def sendall(self, buffer: Buffer, *, timeout: float | None = None) -> None:
        """Writes every byte. After a failure, some may have been written."""

    def recv(self, max_len: int, *, timeout: float | None = None) -> bytes:
        """Reads from 1 to `max_len` bytes, or none at the stream's end."""

    def recv_into(self, buffer: Buffer, *, timeout: float | None = None) -> int:
        """As `recv`, into the start of `buffer`. Returns how many."""

    def shutdown(self, how: int) -> None:
        """Ends one direction or both: `how` is socket.SHUT_RD, SHUT_WR or SHUT_RDWR."""

    def close(self) -> None:
        """Closes it. What was written is still delivered."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Server:
    """Takes the calls to one port. Iterating gives each request, until it or the endpoint is closed."""

    def recv(self, *, timeout: float | None = None) -> Request:
        """Waits for the next request. Any number may wait, and each request goes to one."""

    def __iter__(self) -> Self: ...
    def __next__(self) -> Request: ...
    def close(self) -> None:
        """Stops taking calls. Requests that have been taken can still be answered."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Request:
    """A call to be answered, at any time and from any thread. Dropping it unanswered fails the call."""

    @property
    def peer(self) -> Peer:
        """Who called."""

    @property
    def header(self) -> bytes:
        """What the caller gave as the header."""

    @property
    def nbytes(self) -> int:
        """The length of the body."""

    @property
    def one_way(self) -> bool:
        """Whether the caller wants no reply."""

    @property
    def time_left(self) -> float | None:
        """The seconds until the caller gives up, if that is within an hour of its call."""

    @property
    def cancelled(self) -> bool:
        """Whether the caller has given up or gone."""

    def read(self, *, max_len: int = 1 << 30, timeout: float | None = None) -> bytes:
        """The body, as new bytes. A long one can be read only once."""

    def read_into(self, buffer: Buffer, *, timeout: float | None = None) -> int:
        """Moves the body to the start of `buffer`, and returns its length."""

    def reply(self, header: Buffer, body: Buffer | None = None, *, timeout: float | None = None) -> None:
        """Answers. A long body is not copied, so this ends once the caller has read it, or has gone."""

    def fail(self, reason: str) -> None:
        """Has the caller raise CallFailedError, with this reason."""

@final
class Operation:
    def cancel(self) -> None: ...

@final
class Bell:
    def __new__(cls, endpoint: Endpoint) -> Self: ...
    def descriptors(self) -> tuple[int, int]: ...
    def watch(self) -> Watch: ...
    def poll(self, operation: Operation) -> tuple[Any] | None: ...
    def turn(self) -> tuple[bool, list[int]]: ...

@final
class Watch:
    def wait(self) -> bool: ...
    def stop(self) -> None: ...

@final
class Handle(Generic[_T_co]):
    """An operation that is under way.

    If this is dropped, a collective, a send and a put go on. Anything else is cancelled.
    """

    def wait(self, timeout: float | None = None) -> _T_co:
        """Waits for its end, and returns what the call that blocks would. After a TimedOutError it is still under way.

        A group's receive returns its sender's rank.
        """

    def done(self) -> bool:
        """Whether wait() would return or raise at once."""

    def cancel(self) -> bool:
        """Ends it, unless it is a collective, and returns whether it was cancelled. Its memory is then free.

        A cancelled receive loses nothing. A send or a put that the peer had begun may still take effect.
        """

    def __class_getitem__(cls, value: object) -> GenericAlias: ...

def wait_any(handles: Iterable[Handle[_T]], timeout: float | None = None) -> Handle[_T]:
    """Waits until one of them is done, and returns the first that is."""

def wait_all(handles: Iterable[Handle[_T]], timeout: float | None = None) -> list[_T]:
    """Waits until all are done. Returns what each gives, or raises the first one's error."""

@final
class Meeting:
    def __new__(
        cls,
        place: tuple[int, int] | None,
        at: str | None,
        store: object,
        job: str | None,
        key: bytes | None,
        timeout: float | None,
    ) -> Self: ...
    def join(self, endpoint: Endpoint, again: bool) -> Ranks: ...
    def admit(self, ranks: Ranks) -> Ranks | None: ...

@final
class Ranks:
    timeout: float | None
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def hosts(self) -> list[str]: ...
    def job_ranks(self) -> list[int]: ...
    def peer(self, rank: int) -> Peer: ...
    def start(
        self,
        kind: str,
        datatype: str,
        input: object,
        output: object,
        reduction: str = "sum",
        root: int = 0,
        input_counts: Sequence[int] | None = None,
        output_counts: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> Handle: ...
    def send(self, to: int, tag: int, buffer: object) -> Handle: ...
    def recv(self, source: int | None, tag: int, buffer: object) -> Handle: ...
    def split(self, colour: int | None, key: int) -> Ranks | None: ...
    def subgroup(self, ranks: Sequence[int]) -> Ranks | None: ...
    def shrink(self) -> Ranks: ...
    def abort(self) -> None: ...

def mark(name: str) -> None:
    """Marks this moment on this thread's track."""

def push_range(name: str) -> int:
    """Begins a range inside this thread's open ones, and returns how many of those there are."""

def pop_range() -> int | None:
    """Ends this thread's innermost range, and returns what its push_range did, or None if none is open."""

def start_range(name: str) -> int:
    """Begins a range that need not nest, and that any thread may stop."""

def stop_range(range_id: int) -> None:
    """Ends the range that start_range began."""

def close_all() -> None: ...
def finish_log() -> None: ...
def note_fork() -> None: ...
