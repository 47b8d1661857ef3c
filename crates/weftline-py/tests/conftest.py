import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import Pair
from weftline import Endpoint

os.environ["WEFTLINE_INTERFACES"] = "lo"

# The doubles of GPUs are for Linux, and so is the PyTorch that the tests install.
collect_ignore = ["test_gpu.py", "test_torch.py"] if sys.platform == "win32" else []


@pytest.fixture(params=["shm", "tcp"])
def link(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture
def threads() -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def pair(link: str) -> Iterator[Pair]:
    with Endpoint(links=link) as a, Endpoint(links=link) as b:
        yield Pair(a, b, b.peer(a.address), a.peer(b.address))
