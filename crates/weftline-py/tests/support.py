"""What the tests share."""

import os
import signal
import subprocess
import sys
import textwrap
from typing import NamedTuple

import numpy as np
import pytest
from numpy.typing import NDArray

from weftline import Endpoint, Peer

PATIENCE = 60
# Too long to be sent before its receive.
LONG = 1 << 20
IS_WINDOWS = sys.platform == "win32"
on_linux = pytest.mark.skipif(IS_WINDOWS, reason="it tests what only Linux has")


class Pair(NamedTuple):
    a: Endpoint
    b: Endpoint
    to_a: Peer
    to_b: Peer


def pattern(nbytes: int, seed: int = 0) -> NDArray[np.uint8]:
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def python(code: str, *arguments: object, **variables: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-c", "import sys, weftline\n" + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables)


# Windows sends Ctrl-C only to a whole console, so there a child raises it when its input ends.
_INTERRUPTIBLE = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform == "win32":
    threading.Thread(target=lambda: os.read(0, 1) or signal.raise_signal(signal.SIGINT), daemon=True).start()
"""


def interruptible(code: str, *arguments: object) -> subprocess.Popen[str]:
    code = "import sys, weftline" + _INTERRUPTIBLE + textwrap.dedent(code)
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def interrupt(process: subprocess.Popen[str]) -> None:
    if IS_WINDOWS:
        process.stdin.close()
    else:
        process.send_signal(signal.SIGINT)
