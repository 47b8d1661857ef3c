import array
import ctypes
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pytest

from support import PATIENCE
from weftline import Endpoint, InvalidError


class Tensor:
    """Offers an array through DLPack alone."""

    def __init__(self, values: Any) -> None:
        self.values = values

    def __dlpack__(self, **options: Any) -> Any:
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.values.__dlpack_device__()


class LegacyTensor(Tensor):
    def __dlpack__(self, *, stream: None = None) -> Any:
        return self.values.__dlpack__()


@pytest.fixture(scope="module")
def endpoint() -> Iterator[Endpoint]:
    with Endpoint() as endpoint:
        yield endpoint


def move(endpoint: Endpoint, source: Any, room: Any) -> int:
    endpoint.send(endpoint.peer(endpoint.address), 1, source)
    return endpoint.recv_into(room, 1, timeout=PATIENCE).nbytes


GRID = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
DATES = np.array(["2026-01-01", "2026-07-01"], "datetime64[s]")
RECORDS = np.array([(1, 2.5)], [("Odd", "i4"), ("Other", "f8")])


@pytest.mark.parametrize("values", [GRID, GRID[1], GRID[:1, :1], GRID[:0], np.array(7.5)])
@pytest.mark.parametrize("wrap", [lambda values: values, Tensor, LegacyTensor])
def test_contiguous_array_moves_by_each_protocol(endpoint: Endpoint, values: Any, wrap: Any) -> None:
    room = np.zeros_like(values)
    references = sys.getrefcount(room)
    assert move(endpoint, wrap(values), wrap(room)) == values.nbytes
    assert sys.getrefcount(room) == references
    assert np.array_equal(room, values)


@pytest.mark.parametrize("values", [DATES, RECORDS])
def test_unusual_types_move(endpoint: Endpoint, values: Any) -> None:
    move(endpoint, values, room := np.zeros_like(values))
    assert np.array_equal(room, values)


def test_standard_library_buffers_move(endpoint: Endpoint) -> None:
    with mmap.mmap(-1, 4) as mapped:
        for room in (bytearray(4), memoryview(bytearray(4)), array.array("i", [0]), ctypes.c_int32(), mapped):
            move(endpoint, b"abcd", room)
            assert bytes(room) == b"abcd"


@pytest.mark.parametrize("values", [GRID.T, GRID[:, ::2], GRID[::-1], GRID[0, :, 0]])
@pytest.mark.parametrize("wrap", [lambda values: values, Tensor])
def test_array_that_is_not_contiguous_is_refused(endpoint: Endpoint, values: Any, wrap: Any) -> None:
    with pytest.raises(InvalidError, match="not contiguous"):
        endpoint.send(endpoint.peer(endpoint.address), 2, wrap(values))
    with pytest.raises(InvalidError, match="not contiguous"):
        endpoint.recv_into(wrap(values), 2)


def test_read_only_memory_is_sent_and_never_written(endpoint: Endpoint) -> None:
    frozen = np.frombuffer(b"abcd", np.uint8)
    for memory in (b"abcd", frozen, Tensor(frozen)):
        assert move(endpoint, memory, room := bytearray(4)) == 4 and room == b"abcd"
        endpoint.register(memory, "r").close()
        with pytest.raises(InvalidError, match="read-only"):
            endpoint.recv_into(memory, 2)
        with pytest.raises(InvalidError, match="read-only"):
            endpoint.register(memory, "ra")


def test_what_has_no_bytes_is_refused(endpoint: Endpoint) -> None:
    with pytest.raises(InvalidError, match="Python objects"):
        endpoint.recv_into(np.array([None]), 2)
    with pytest.raises(ValueError, match="dtype"):
        endpoint.recv_into(np.zeros(1, [("when", "datetime64[s]"), ("what", "O")]), 2)
    with pytest.raises(TypeError, match="str has no buffer protocol"):
        endpoint.send(endpoint.peer(endpoint.address), 2, "text")
