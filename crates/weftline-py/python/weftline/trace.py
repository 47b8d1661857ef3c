"""Markers: the program's own phases, on the timeline of `weftline trace`. Untraced, they do nothing."""

import contextlib
from collections.abc import Iterator

from ._native import mark, pop_range, push_range, start_range, stop_range

__all__ = ["mark", "pop_range", "push_range", "range", "start_range", "stop_range"]


@contextlib.contextmanager
def range(name: str, *, nested: bool = True) -> Iterator[None]:
    """A range around a `with` block, or each call of the function that it decorates.

    Tasks that share a thread do not nest: around an `await`, pass `nested=False`.
    """
    started = push_range(name) if nested else start_range(name)
    try:
        yield
    finally:
        if nested:
            pop_range()
        else:
            stop_range(started)
