"""Log lines, metrics, and what a timeout says."""

import re

import pytest

from support import Pair, python
from weftline import TimedOutError

LOSES_A_PEER = """
    import logging, os, subprocess
    os.dup2(1, 2)
    exec(sys.argv[1])
    child = "import os, sys, weftline as w; e = w.Endpoint(); e.send(e.peer(w.Address(sys.argv[1])), 1, b''); input()"
    endpoint = weftline.Endpoint()
    command = [sys.executable, "-c", child, str(endpoint.address)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | {"RANK": "5"}) as other:
        peer = endpoint.recv_into(bytearray(), 1).peer
        other.kill()
    try:
        endpoint.recv_into(bytearray(), 2, source=peer)
    except weftline.PeerFailedError:
        pass
"""
FAILURE = r"peer failed: rank 5 on host \S+ \(peer 0\): "


def log_of(setup):
    with python(LOSES_A_PEER, setup, RANK="3") as process:
        return process.stdout.read()


def test_a_line_has_its_time_level_host_and_rank_where_no_handler_takes_it() -> None:
    start = r"20\d\d-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z WARN \S+ rank 3 weftline\[\d+\]: "
    assert re.fullmatch(start + FAILURE + ".*\n", log_of(""))


def test_lines_reach_logging_at_the_level_of_its_logger() -> None:
    setup = "logging.basicConfig(format='%(name)s %(levelname)s %(weftline_rank)s %(message)s')"
    assert re.fullmatch(r"weftline WARNING 3 \S+ rank 3: " + FAILURE + ".*\n", log_of(setup))
    assert "weftline INFO 3 " in log_of(setup + "; logging.getLogger('weftline').setLevel('INFO')")


def test_an_exit_waits_for_a_slow_handler() -> None:
    slow = "logging.getLogger('weftline').addFilter(lambda _: __import__('time').sleep(0.3) or True)"
    assert re.search(FAILURE, log_of("logging.basicConfig(); " + slow))


def test_a_timeout_of_many_slices_explains_itself_and_counts_once(pair: Pair) -> None:
    a, b, from_a, to_b = pair
    a.send(to_b, 41, b"")
    words = r"waited \S+ m?s for process \d+ on host \S+ on tag 42; this endpoint holds a message with tag 41"
    with pytest.raises(TimedOutError, match=words):
        b.recv_into(bytearray(), 42, source=from_a, timeout=0.2)
    with a.listen_for_streams(7), b.open_stream(from_a, 7) as stream, pytest.raises(TimedOutError, match="stream of port 7"):
        stream.recv(1, timeout=0.2)
    assert re.search(r"^weftline_timeouts_total\{.*\} 2$", b.metrics(), re.MULTILINE)
