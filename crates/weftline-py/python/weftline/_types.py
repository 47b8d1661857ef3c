"""Names for annotations."""

from collections.abc import Iterator
from typing import Any, Literal, Protocol, TypeAlias

# Contiguous memory with the buffer protocol, __dlpack__ or __cuda_array_interface__. NumPy's stubs
# declare the first only from Python 3.12, and CuPy's none.
Buffer: TypeAlias = Any

Until: TypeAlias = Literal["buffered", "delivered", "matched"]

Word: TypeAlias = Literal["int32", "uint32", "int64", "uint64"]


class Pieces(Protocol):
    """Rows of a local offset, a remote offset and a length, in bytes: best an n x 3 integer array."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...


class Pages(Protocol):
    """Page numbers: best a flat array of integers."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
