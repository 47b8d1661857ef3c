"""Runs native operations on an asyncio loop, which sleeps on the endpoint's descriptor."""

import asyncio
from typing import Any

from . import _native, _readers


class _Pump:
    """Drives one endpoint on one loop, for as long as a task waits for it there."""

    def __init__(self, driver: "Driver", loop: asyncio.AbstractEventLoop) -> None:
        self.bell = _native.Bell(driver.native)
        self.waiting: dict[int, asyncio.Future[None]] = {}
        self._driver = driver
        self._loop = loop
        self._due = False
        self._stop_reading = _readers.start(loop, self.bell, self._turn)

    def turn_soon(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._due = False
        if not self.waiting:
            if self._driver.pumps.get(self._loop) is self:
                del self._driver.pumps[self._loop]
                self._stop_reading()
            return
        may_sleep, rung = self.bell.turn()
        for operation in rung:
            future = self.waiting.get(operation)
            if future and not future.done():
                future.set_result(None)
        if not may_sleep:
            self.turn_soon()


class Driver:
    """What the handles of one asyncio endpoint share."""

    def __init__(self, endpoint: _native.Endpoint) -> None:
        self.native: Any = endpoint._deferred()
        self.pumps: dict[asyncio.AbstractEventLoop, _Pump] = {}

    def _pump(self, loop: asyncio.AbstractEventLoop) -> _Pump:
        if loop not in self.pumps:
            for other in list(self.pumps):
                if other.is_closed():
                    self.pumps.pop(other, None)
            self.pumps[loop] = _Pump(self, loop)
        return self.pumps[loop]

    async def run(self, operation: _native.Operation) -> Any:
        """The result is taken only as it is returned, so cancelling loses nothing."""
        loop = asyncio.get_running_loop()
        pump = self._pump(loop)
        try:
            while (result := pump.bell.poll(operation)) is None:
                pump.waiting[id(operation)] = future = loop.create_future()
                pump.turn_soon()
                await future
            return result[0]
        finally:
            operation.cancel()
            pump.waiting.pop(id(operation), None)
