"""What the tests share."""

import os
import subprocess
import sys
import textwrap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weftline import Endpoint, Peer

PATIENCE = 60
# Too long to be sent before its receive.
LONG = 1 << 20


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
