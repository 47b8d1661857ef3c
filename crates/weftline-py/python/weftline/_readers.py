"""Has an asyncio loop make a call whenever an endpoint needs a turn."""

import asyncio
import sys
import threading
import weakref
from collections.abc import Callable

from . import _native

Call = Callable[[], object]


def _on_descriptors(loop: asyncio.AbstractEventLoop, bell: _native.Bell, turn: Call) -> Call:
    descriptors = bell.descriptors()
    for descriptor in descriptors:
        loop.add_reader(descriptor, turn)
    return lambda: [loop.remove_reader(descriptor) for descriptor in descriptors]


def _on_thread(loop: asyncio.AbstractEventLoop, bell: _native.Bell, turn: Call) -> Call:
    """No loop of Windows' has a public way to wait on a handle. The thread keeps no endpoint open."""
    watch, has_turned, find_turn = bell.watch(), threading.Semaphore(0), weakref.WeakMethod(turn)

    def take_turn() -> None:
        try:
            if found := find_turn():
                found()
        finally:
            has_turned.release()

    def run() -> None:
        while watch.wait():
            try:
                loop.call_soon_threadsafe(take_turn)
            except RuntimeError:  # The loop is closed.
                return
            has_turned.acquire()

    def stop() -> None:
        watch.stop()
        has_turned.release()

    threading.Thread(target=run, name="weftline-aio", daemon=True).start()
    return weakref.finalize(bell, stop)


def start(loop: asyncio.AbstractEventLoop, bell: _native.Bell, turn: Call) -> Call:
    """`turn` is a method of the bell's owner. Returns the call that ends this."""
    return (_on_thread if sys.platform == "win32" else _on_descriptors)(loop, bell, turn)
