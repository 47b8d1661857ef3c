import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import weftline
from support import LONG, PATIENCE, Pair, pattern
from weftline import Address, Endpoint, InvalidError, TimedOutError


@pytest.mark.parametrize("nbytes", [0, 8, 5000, 3 * LONG + 1])
def test_array_arrives_with_its_envelope(pair: Pair, threads: ThreadPoolExecutor, nbytes: int) -> None:
    sent, room = pattern(nbytes), np.zeros(nbytes + 3, np.uint8)
    sending = threads.submit(pair.a.send, pair.to_b, 2**64 - 1, sent, data=9, until="matched")
    envelope = pair.b.recv_into(room, timeout=PATIENCE)
    assert sending.result(PATIENCE) is None
    assert (envelope.peer, envelope.tag, envelope.data, envelope.nbytes) == (pair.to_a, 2**64 - 1, 9, nbytes)
    assert room.tobytes() == sent.tobytes() + bytes(3)


def test_tags_masks_and_sources_choose_the_message(pair: Pair) -> None:
    for tag in (0x11, 0x22, 0x33):
        pair.a.send(pair.to_b, tag, bytes([tag]))
    assert pair.b.probe(0x33, timeout=PATIENCE).nbytes == 1
    pair.b.send(myself := pair.b.peer(pair.b.address), 0x11, b"own")
    assert pair.b.recv(source=myself)[0] == b"own"
    assert [pair.b.recv(0x20, mask=0xF0)[0], pair.b.recv(0x33)[0], pair.b.recv()[0]] == [
        b"\x22",
        b"\x33",
        b"\x11",
    ]


def test_message_that_does_not_fit_says_how_long_it_is(pair: Pair) -> None:
    pair.a.send(pair.to_b, 1, b"0123456789")
    with pytest.raises(weftline.TooLongError) as too_long:
        pair.b.recv(1, max_len=9)
    with pytest.raises(weftline.TruncatedError) as truncated:
        pair.b.recv_into(room := bytearray(4), 1)
    assert (too_long.value.envelope.nbytes, truncated.value.envelope.nbytes, room) == (10, 10, b"0123")
    assert str(pickle.loads(pickle.dumps(truncated.value))) == str(truncated.value)


def test_timeout_frees_the_buffer_and_loses_nothing(pair: Pair) -> None:
    room = bytearray(4)
    for timeout in (0, 0.07):
        with pytest.raises(TimeoutError):
            pair.b.recv_into(room, 1, timeout=timeout)
    with pytest.raises(TimedOutError):
        pair.a.send(pair.to_b, 2, long := bytearray(LONG), timeout=0.01)
    long.clear()
    pair.a.send(pair.to_b, 1, b"late")
    assert (pair.b.recv(1, timeout=PATIENCE)[0], room) == (b"late", bytes(4))


def test_threads_share_an_endpoint(pair: Pair, threads: ThreadPoolExecutor) -> None:
    def echo(tag: int) -> None:
        for _ in range(50):
            pair.b.send(pair.to_a, tag, pair.b.recv(tag, timeout=PATIENCE)[0])

    def ask(tag: int) -> list[bytes]:
        answers = []
        for count in range(50):
            pair.a.send(pair.to_b, tag, bytes([tag, count]))
            answers.append(pair.a.recv(tag, timeout=PATIENCE)[0])
        return answers

    for tag in range(3):
        threads.submit(echo, tag)
    assert list(threads.map(ask, range(3))) == [
        [bytes([tag, count]) for count in range(50)] for tag in range(3)
    ]


def test_busy_exchange_keeps_order_tags_and_lengths(pair: Pair) -> None:
    """Calls that follow one another closely take short cuts."""
    room = bytearray(4)
    for count in range(500):
        sent = count.to_bytes(4)
        for tag, body in ((1, sent), (2, b"skip"), (1, sent[::-1]), (1, b"too long")):
            pair.a.send(pair.to_b, tag, body, data=count)
        assert pair.b.recv_into(room, 1).data == count and room == sent
        assert pair.b.recv_into(room, 1, source=pair.to_a).nbytes == 4 and room == sent[::-1]
        assert pair.b.recv_into(room).tag == 2
        with pytest.raises(weftline.TruncatedError):
            pair.b.recv_into(room)


def test_closing_ends_the_calls_that_wait(pair: Pair, threads: ThreadPoolExecutor) -> None:
    pair.a.send(pair.to_b, 1, b"", until="delivered")
    ours, theirs = threads.submit(pair.a.recv), threads.submit(pair.b.recv, 2, source=pair.to_a)
    pair.a.close()
    assert isinstance(ours.exception(PATIENCE), weftline.ClosedError)
    failure = theirs.exception(PATIENCE)
    assert isinstance(failure, weftline.PeerFailedError) and failure.peer == pair.to_a
    departure = pair.b.departure(timeout=PATIENCE)
    assert (departure.peer, departure.orderly) == (pair.to_a, True)
    with pytest.raises(weftline.ClosedError):
        pair.a.send(pair.to_b, 1, b"")


def test_traffic_is_counted_and_paths_are_reported(pair: Pair, link: str) -> None:
    pair.a.send(pair.to_b, 1, b"12345")
    pair.b.recv(1, timeout=PATIENCE)
    sent = {"messages_sent": 1, "bytes_sent": 5, "messages_received": 0, "bytes_received": 0, "failovers": 0}
    assert pair.a.counters() == pair.a.counters(pair.to_b, link=link) == sent
    assert (pair.b.counters()["bytes_received"], pair.a.counters(link="udp")["bytes_sent"]) == (5, 0)
    assert (pair.a.links(pair.to_b), pair.b.peers()) == ([link], [pair.to_a])
    assert pair.a.address_of(pair.to_b) == pair.b.address
    news = pair.a.path_change(timeout=PATIENCE)
    assert (news.peer, news.link, news.change, news.reason) == (pair.to_b, link, "up", "")


def test_peers_meet_at_a_port_if_they_hold_the_key(pair: Pair, threads: ThreadPoolExecutor) -> None:
    with pair.b.listen("127.0.0.1:0", key=b"right") as listener:
        with pytest.raises(ConnectionRefusedError):
            pair.a.connect(f"127.0.0.1:{listener.port}", key=b"wrong")
        assert pair.a.connect(f"127.0.0.1:{listener.port}", key=b"right") == pair.to_b
        assert listener.accept(timeout=PATIENCE) == pair.to_a
        waiting = threads.submit(listener.accept)
    assert isinstance(waiting.exception(PATIENCE), weftline.Error)


def test_address_survives_pickle_text_and_bytes_and_hides_its_secret() -> None:
    address = Endpoint().address
    copies = {pickle.loads(pickle.dumps(address)), Address(f" {address}\r\n"), Address(bytes(address))}
    assert copies == {address} and str(address)[-30:] not in repr(address)
    with pytest.raises(InvalidError):
        Address("nonsense")


def test_mistakes_are_named() -> None:
    one, other = Endpoint(links=["shm", "tcp"], stats=False, spin=None), Endpoint()
    peer = one.peer(other.address)
    with pytest.raises(InvalidError, match="WEFTLINE_LINKS"):
        Endpoint(lnks="tcp")
    with pytest.raises(InvalidError, match="another endpoint's"):
        other.send(peer, 1, b"")
    with pytest.raises(InvalidError, match="seconds from 0 up"):
        one.recv(timeout=-1)
    with pytest.raises(InvalidError, match="needs a tag"):
        one.recv(mask=1)
    with pytest.raises(TypeError, match="pickle its Address"):
        pickle.dumps(peer)
    with pytest.raises(OverflowError):
        one.send(peer, -1, b"")
