"""Groups of processes, and their collectives."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal, Protocol, Self

from . import _native
from ._errors import InvalidError
from ._native import Endpoint, Handle, Peer
from ._types import Buffer

Op = Literal["sum", "avg", "prod", "min", "max", "and", "or", "xor"]
Blocks = Buffer | list[Buffer]
Counts = Sequence[int] | None

_KINDS = {"bhilqn": "int", "BHILQNc": "uint", "efd": "float"}
_names: dict[object, str] = {}


class Store(Protocol):
    """A key-value store that every rank reaches."""

    def set(self, key: str, value: bytes, /) -> object:
        """Replaces a key's value."""

    def get(self, key: str, /) -> bytes | None:
        """A key's value, or None. It must not wait for one."""


def _datatype(buffer: Any) -> str:
    """The name of a buffer's elements, as NumPy has it."""
    dtype = getattr(buffer, "dtype", None)
    if dtype is not None:
        return _names.get(dtype) or _names.setdefault(dtype, str(dtype).removeprefix("torch."))
    with memoryview(buffer) as view:
        code = view.format.lstrip("@=<")
        sized = (f"{kind}{8 * view.itemsize}" for codes, kind in _KINDS.items() if code in codes)
        return "bool" if code == "?" else next(sized, view.format)


def _buffers(side: Blocks | None) -> list[Buffer]:
    buffers = side if isinstance(side, list) else [] if side is None else [side]
    if any(isinstance(buffer, tuple | list) for buffer in buffers):
        raise TypeError("a collective takes an array, a tensor or another buffer, or a list of those")
    return buffers


class Meeting:
    """Which rank of which job this process is, and where it meets the others.

    With no rank and size, those come from torchrun, mpirun or srun, and a process that none started is alone. `at` is
    a "host:port" on which rank 0 listens, or a folder that all share; without it or a `store`, WEFTLINE_RENDEZVOUS
    says. Only ranks that give the same `job` meet. `key` replaces the user's key file.
    """

    def __init__(
        self,
        rank: int | None = None,
        size: int | None = None,
        *,
        at: str | os.PathLike[str] | None = None,
        store: Store | None = None,
        job: str | None = None,
        key: bytes | None = None,
        timeout: float | None = 300,
    ) -> None:
        if (rank is None) != (size is None) or min(rank or 0, size or 0) < 0:
            raise InvalidError(f"a rank and a size come together and are not negative, unlike {rank} and {size}")
        place = None if rank is None or size is None else (rank, size)
        where = at if at is None or isinstance(at, str) else os.path.abspath(at)
        self._meeting = _native.Meeting(place, where, store, job, key, timeout)

    def join(self, endpoint: Endpoint | None = None) -> Group:
        """Waits until every rank has called it. With no endpoint, the group opens its own."""
        endpoint = endpoint or Endpoint()
        return Group(self._meeting.join(endpoint, False), endpoint)

    def rejoin(self, endpoint: Endpoint | None = None) -> Group:
        """Joins a running group in place of a rank that it has lost, once that calls admit()."""
        endpoint = endpoint or Endpoint()
        return Group(self._meeting.join(endpoint, True), endpoint)


class Group:
    """Processes that know each other by rank. Every rank calls the collectives in the same order.

    A collective with no `out` is in place. With `wait=False` it returns at once, and its buffers are in use until its
    handle's wait() has returned. A buffer that has a block for each rank may be a list of them; otherwise the blocks
    are equal, or have `counts` elements. Once a collective has raised GroupError, so do all that follow it.
    """

    def __init__(self, ranks: _native.Ranks, endpoint: Endpoint) -> None:
        self._ranks = ranks
        self.endpoint, self.rank, self.size = endpoint, ranks.rank, ranks.size

    @staticmethod
    def join(endpoint: Endpoint | None = None) -> Group:
        """Joins the job that started this process. See Meeting for other ways."""
        return Meeting().join(endpoint)

    def __repr__(self) -> str:
        return f"<rank {self.rank} of a weftline.Group of {self.size}>"

    @property
    def timeout(self) -> float | None:
        """The seconds that each collective may take. With None it waits for as long as the ranks live."""
        return self._ranks.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._ranks.timeout = seconds

    def hosts(self) -> list[str]:
        """The name of each rank's host."""
        return self._ranks.hosts()

    def job_ranks(self) -> list[int]:
        """The rank that each had when it joined the job."""
        return self._ranks.job_ranks()

    def peer(self, rank: int) -> Peer:
        """A rank as a peer of the endpoint."""
        return self._ranks.peer(rank)

    def _run(
        self,
        kind: str,
        buffer: Blocks | None,
        out: Blocks | None,
        wait: bool,
        op: str = "sum",
        root: int = 0,
        counts: tuple[Counts, Counts] = (None, None),
    ) -> Handle:
        types = {_datatype(each) for each in _buffers(buffer) + _buffers(out)} or {"uint8"}
        if len(types) > 1:
            raise InvalidError(f"the buffers of a {kind} have different types: {' and '.join(sorted(types))}")
        given, taken = (None, buffer) if out is None else (buffer, out)
        handle = self._ranks.start(kind, types.pop(), given, taken, op, root, *counts)
        if wait:
            handle.wait()
        return handle

    def barrier(self, *, wait: bool = True) -> Handle:
        """Ends once every rank has called it."""
        return self._run("barrier", None, None, wait)

    def broadcast(self, buffer: Buffer, root: int = 0, *, wait: bool = True) -> Handle:
        """Fills every rank's buffer with the root's."""
        return self._run("broadcast", buffer, None, wait, root=root)

    def reduce(
        self, buffer: Buffer, root: int = 0, op: Op = "sum", *, out: Buffer | None = None, wait: bool = True
    ) -> Handle:
        """Gives the root every rank's buffer, combined."""
        return self._run("reduce", buffer, out if self.rank == root else [], wait, op, root)

    def all_reduce(self, buffer: Buffer, op: Op = "sum", *, out: Buffer | None = None, wait: bool = True) -> Handle:
        """Gives that to every rank."""
        return self._run("all_reduce", buffer, out, wait, op)

    def gather(
        self, buffer: Blocks, root: int = 0, *, out: Blocks | None = None, counts: Counts = None, wait: bool = True
    ) -> Handle:
        """Gives the root each rank's buffer, as a block of its own."""
        out = out if self.rank == root else []
        return self._run("gather", buffer, out, wait, root=root, counts=(counts, counts))

    def all_gather(
        self, buffer: Blocks, *, out: Blocks | None = None, counts: Counts = None, wait: bool = True
    ) -> Handle:
        """Gives those to every rank. In place, this rank's block is its input."""
        return self._run("all_gather", buffer, out, wait, counts=(counts, counts))

    def scatter(
        self,
        buffer: Blocks | None,
        root: int = 0,
        *,
        out: Buffer | None = None,
        counts: Counts = None,
        wait: bool = True,
    ) -> Handle:
        """Gives each rank its block of the root's buffer."""
        return self._run("scatter", buffer, out, wait, root=root, counts=(counts, counts))

    def reduce_scatter(
        self, buffer: Blocks, op: Op = "sum", *, out: Buffer | None = None, counts: Counts = None, wait: bool = True
    ) -> Handle:
        """Gives each rank its block of every rank's buffer, combined. In place, only that block changes."""
        return self._run("reduce_scatter", buffer, out, wait, op, counts=(counts, counts))

    def all_to_all(
        self,
        buffer: Blocks,
        *,
        out: Blocks | None = None,
        counts: Counts = None,
        out_counts: Counts = None,
        wait: bool = True,
    ) -> Handle:
        """Gives each rank its block of each rank's buffer."""
        return self._run("all_to_all", buffer, out, wait, counts=(counts, counts if out is None else out_counts))

    def isend(self, to: int, buffer: Buffer, tag: int = 0) -> Handle:
        """Starts a send to a rank. Dropping the handle gives it up."""
        return self._ranks.send(to, tag, *_buffers([buffer]))

    def irecv(self, source: int | None, buffer: Buffer, tag: int = 0) -> Handle:
        """Starts a receive from a rank, or from any. Dropping the handle gives it up."""
        return self._ranks.recv(source, tag, *_buffers([buffer]))

    def _beside(self, ranks: _native.Ranks | None) -> Self | None:
        return None if ranks is None else type(self)(ranks, self.endpoint)

    # Each of these first waits for the other ranks in a barrier, which a signal can interrupt.

    def split(self, colour: int | None, key: int = 0) -> Self | None:
        """A group for each colour, ordered by the keys. Every rank calls it, and one with no colour gets none."""
        self.barrier()
        return self._beside(self._ranks.split(colour, key))

    def subgroup(self, ranks: Sequence[int]) -> Self | None:
        """A group of these ranks. Every rank calls it, and those that it leaves out get none."""
        self.barrier()
        return self._beside(self._ranks.subgroup(ranks))

    def admit(self, meeting: Meeting) -> Self | None:
        """A group with the ranks that wait in rejoin() too, if any do. Every rank calls it."""
        self.barrier()
        return self._beside(meeting._meeting.admit(self._ranks))

    def shrink(self) -> Self:
        """Ends this group, and makes one of the ranks that live and call this too."""
        return type(self)(self._ranks.shrink(), self.endpoint)

    def abort(self) -> None:
        """Fails the collectives that are under way, and all later ones, on every rank."""
        self._ranks.abort()
