import multiprocessing
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import weftline
from support import IS_WINDOWS, PATIENCE, interrupt, interruptible, on_linux, python
from weftline import Address, Endpoint, Key

ROOT = Path(__file__).parents[3]
kept: list[Endpoint] = []


def child(address: Address, key: Key) -> None:
    """It never closes its endpoint, and sends from a thread that outlasts it."""
    kept.append(endpoint := Endpoint())
    parent = endpoint.peer(address)

    def finish() -> None:
        threading.main_thread().join()
        endpoint.send(parent, 1, key_bytes)

    key_bytes = int(key).to_bytes(8)
    threading.Thread(target=finish).start()


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_child_that_sends_and_ends_loses_nothing(method: str) -> None:
    with Endpoint() as endpoint:
        context = multiprocessing.get_context(method)
        process = context.Process(target=child, args=(endpoint.address, Key(7)))
        process.start()
        assert endpoint.recv(1, timeout=PATIENCE)[0] == (7).to_bytes(8)
        assert endpoint.departure(timeout=PATIENCE).orderly
        process.join(PATIENCE)
        assert process.exitcode == 0


@on_linux
def test_forked_child_is_told_to_open_its_own_and_harms_nothing() -> None:
    code = """
        import os
        a, b = weftline.Endpoint(), weftline.Endpoint()
        peer, region, listener = a.peer(b.address), b.allocate(8), b.listen_for_streams(1)
        near, far = a.open_stream(peer, 1), listener.accept()
        if os.fork() == 0:
            try:
                a.send(peer, 1, b"")
            except weftline.InvalidError as error:
                print(error)
            for handle in (near, far, region, listener, a, b):
                handle.close()
            sys.exit()
        assert os.wait()[1] == 0
        a.put(peer, region.key, b"12345678")
        near.send(b"alive")
        print(far.recv(9))
    """
    refusal, alive = python(code).communicate(timeout=PATIENCE)[0].splitlines()
    assert "open a new one after a fork" in refusal and alive == "b'alive'"


@pytest.mark.parametrize(
    "wait",
    [
        "endpoint.recv_into(room, 5)",
        "endpoint.send(parent, 5, room)",
        "endpoint.serve(1).recv()",
        "endpoint.call(parent, 1, b'', room)",
        "endpoint.open_stream(parent, 1).recv(1)",
    ],
)
def test_ctrl_c_interrupts_a_wait_and_leaves_the_endpoint_good(wait: str) -> None:
    code = f"""
        endpoint, room = weftline.Endpoint(), bytearray(1 << 20)
        parent = endpoint.peer(weftline.Address(sys.argv[1]))
        try:
            threading.Timer(0.1, endpoint.send, (parent, 1, b"waiting")).start()
            {wait}
        except KeyboardInterrupt:
            room.clear()
            endpoint.send(parent, 1, b"interrupted")
    """
    with Endpoint() as endpoint, endpoint.serve(1), endpoint.listen_for_streams(1):
        with interruptible(code, endpoint.address) as process:
            assert endpoint.recv(1, timeout=PATIENCE)[0] == b"waiting"
            interrupt(process)
            assert endpoint.recv(1, timeout=PATIENCE)[0] == b"interrupted"
        assert process.returncode == 0


def test_ctrl_c_interrupts_a_close() -> None:
    code = """
        endpoint = weftline.Endpoint(close_timeout=3600, log="off")
        parent = endpoint.peer(weftline.Address(sys.argv[1]))
        threading.Thread(target=endpoint.send, args=(parent, 1, bytes(1 << 20)), daemon=True).start()
        endpoint.recv(2)
        try:
            print("closing", flush=True)
            endpoint.close()
        except KeyboardInterrupt:
            print("interrupted")
    """
    with Endpoint(log="off", eager_budget="64k") as endpoint, interruptible(code, endpoint.address) as process:
        endpoint.send(endpoint.probe(1, timeout=PATIENCE).peer, 2, b"")
        assert process.stdout.readline() == "closing\n"
        time.sleep(0.2)
        interrupt(process)
        assert process.stdout.readline() == "interrupted\n"


@on_linux
def test_receive_that_runs_short_of_memory_raises_and_keeps_its_message() -> None:
    code = """
        import resource
        endpoint = weftline.Endpoint()
        endpoint.send(endpoint.peer(weftline.Address(sys.argv[1])), 1, b"")
        size = endpoint.probe(2).nbytes
        unlimited = resource.getrlimit(resource.RLIMIT_AS)
        for spare, error in ((size // 2, weftline.TooLongError), (size * 3 // 2, MemoryError)):
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + spare, unlimited[1]))
            try:
                endpoint.recv()
            except error:
                print("short", flush=True)
        resource.setrlimit(resource.RLIMIT_AS, unlimited)
        print([endpoint.recv()[0].count(7) for _ in range(2)])
    """
    size = 256 << 20
    with Endpoint() as endpoint, python(code, endpoint.address) as process:
        peer = endpoint.recv(1, timeout=PATIENCE)[1].peer
        endpoint.send(peer, 2, b"\7" * size, timeout=PATIENCE)
        endpoint.send(peer, 3, b"\7", timeout=PATIENCE)
        assert process.stdout.read() == f"short\nshort\n[{size}, 1]\n"


def test_full_budget_is_reported_once_with_who_fills_it() -> None:
    code = """
        import contextlib, os
        os.dup2(1, 2)
        with weftline.Endpoint(eager_budget="64k") as full, weftline.Endpoint() as sender:
            for _ in range(40):
                with contextlib.suppress(weftline.TimedOutError):
                    sender.send(sender.peer(full.address), 1, bytes(4000), timeout=0.02)
    """
    with python(code) as process:
        [warning] = process.stdout.readlines()
    assert "fill the 64 KiB of WEFTLINE_EAGER_BUDGET" in warning and "KiB from process " in warning


def test_exit_delivers_though_a_daemon_thread_still_waits() -> None:
    code = """
        import threading
        endpoint = weftline.Endpoint()
        threading.Thread(target=endpoint.recv, daemon=True).start()
        endpoint.send(endpoint.peer(weftline.Address(sys.argv[1])), 1, b"last words")
    """
    with Endpoint() as endpoint, python(code, endpoint.address) as process:
        assert endpoint.recv(1, timeout=PATIENCE)[0] == b"last words"
        endpoint.departure(timeout=PATIENCE)
    assert process.returncode == 0


def test_killed_peer_is_an_exception() -> None:
    code = """
        endpoint = weftline.Endpoint()
        endpoint.send(endpoint.peer(weftline.Address(sys.argv[1])), 1, b"")
        endpoint.recv()
    """
    with Endpoint() as endpoint, python(code, endpoint.address) as process:
        peer = endpoint.recv(1, timeout=PATIENCE)[1].peer
        process.kill()
        with pytest.raises(weftline.PeerFailedError):
            endpoint.recv(source=peer, timeout=PATIENCE)


def test_markers_reach_the_trace(tmp_path: Path) -> None:
    code = """
        from weftline import trace
        @trace.range("decorated")
        def step():
            with trace.range("free", nested=False):
                trace.mark("<b>\\udc80")
            print(trace.push_range("inner"), trace.pop_range())
        step()
        print(trace.pop_range())
    """
    assert python(code, WEFTLINE_TRACE=str(tmp_path)).communicate(timeout=PATIENCE)[0] == "1 1\nNone\n"
    recorded = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert all(name in recorded for name in (b"decorated", b"free", b"<b>", b"inner"))


@on_linux
def test_install_has_the_command_which_finds_the_provider() -> None:
    assert weftline.__version__ in subprocess.check_output(["weftline", "--version"], text=True)
    plan = subprocess.check_output(["weftline", "run", "--dry-run", "--", "true"], text=True)
    assert str(Path(weftline.__file__).parents[3] / "libfabric") in plan


@on_linux
def test_stubs_match_the_module(tmp_path: Path) -> None:
    command = [sys.executable, "-m", "mypy.stubtest", "--ignore-unused-allowlist", "--allowlist", "known"]
    # Python gives a buffer this name only from 3.12.
    (tmp_path / "known").write_text("weftline._native.Region.__buffer__\nweftline._native.__all__\n")
    subprocess.run([*command, "weftline._native"], check=True, cwd=tmp_path)


OUTPUTS = {
    "kv_cache": ["^200 requests served", "lost their prefiller", "timed out", "was refused", "^[1-9].* failovers"]
}


@pytest.mark.parametrize(
    "example", sorted(ROOT.glob("crates/weftline-py/examples/*.py")), ids=lambda path: path.stem
)
def test_example_runs(example: Path) -> None:
    if IS_WINDOWS and example.stem == "kv_cache":
        pytest.skip("it stages its mishaps by means of Linux")
    output = subprocess.check_output([sys.executable, example], text=True, timeout=2 * PATIENCE)
    for words in OUTPUTS.get(example.stem, []):
        assert re.search(words, output, re.MULTILINE), output
