"""The library's log, as records of the logger `weftline`."""

import atexit
import logging

from ._native import finish_log

_LOGGER = logging.getLogger("weftline")
_LEVELS = {"ERROR": logging.ERROR, "WARN": logging.WARNING, "INFO": logging.INFO}

# This runs before logging's own exit handler, which was registered earlier and closes the handlers.
atexit.register(finish_log)


def choose_level(wanted: int | None) -> int:
    """The logger's own level, which `WEFTLINE_LOG` sets if the program has not."""
    if wanted is not None and _LOGGER.level == logging.NOTSET:
        _LOGGER.setLevel(wanted)
    return _LOGGER.level


def emit(level: str, text: str, created: float, host: str, rank: int | None) -> bool:
    """Logs a line. Returns False if the program has no handler, so that the line is printed instead."""
    if not _LOGGER.hasHandlers():
        return False
    number = _LEVELS.get(level, logging.DEBUG)
    if _LOGGER.isEnabledFor(number):
        place = host if rank is None else f"{host} rank {rank}"
        extra = {"weftline_host": host, "weftline_rank": rank}
        record = _LOGGER.makeRecord(_LOGGER.name, number, "", 0, "%s: %s", (place, text), None, extra=extra)
        record.created, record.msecs = created, created % 1 * 1000
        _LOGGER.handle(record)
    return True
