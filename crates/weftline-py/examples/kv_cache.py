"""Serves many requests at once, with prefill and decode in separate processes.

Each process keeps its key-value cache in a tensor for each layer, in pages. For each request the decoder sets pages
aside and grants a prefiller the right to write. When the request has ended, well or badly, the decoder revokes the
grant, and only then gives the pages to another. With PyTorch tensors on a GPU, the calls are the same.

Three things go wrong on purpose: one prefiller is killed, one has its connections cut, and one answers a request
after it has timed out. Every page is checked when it arrives, and again before it is freed.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import time
from collections import Counter, deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import weftline

LAYERS, PAGES, REQUESTS, AT_ONCE = 8, 512, 200, 16
# The keys and then the values of 16 tokens.
PAGE_SHAPE = (2, 16, 128)
PAGE_BYTES = 2 * 16 * 128 * 2
PATIENCE, DECODE_SECONDS = 3.0, 0.01
READY, JOB, STOP = 1, 2, 3
# Each prefiller's mishap comes with its tenth job.
MISHAPS, UNLUCKY = ("killed", "cut", "late"), 10

Cache = list[NDArray[np.float16]]
Pages = NDArray[np.int64]


def new_cache() -> Cache:
    return [np.zeros((PAGES, *PAGE_SHAPE), np.float16) for _ in range(LAYERS)]


def attention_state(request: int, pages: int) -> NDArray[np.float16]:
    """Stands for a model's forward pass over the request's prompt."""
    return np.random.default_rng(request).random((LAYERS, pages, *PAGE_SHAPE), np.float32).astype(np.float16)


def shuffled_pages() -> list[int]:
    return [int(page) for page in np.random.default_rng().permutation(PAGES)]


def take(free: list[int], count: int) -> Pages:
    return np.array([free.pop() for _ in range(count)])


def cut_connections() -> None:
    """Breaks this process's TCP connections, as a switch that restarts would."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as it:
            if it.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP and it.getpeername():
                it.shutdown(socket.SHUT_RDWR)


def prefill(decoder_address: weftline.Address, mishap: str) -> None:
    cache, free, jobs = new_cache(), shuffled_pages(), 0
    settings = {"links": "tcp"} if mishap == "cut" else {}
    with weftline.Endpoint(**settings) as endpoint:
        decoder, plan = endpoint.peer(decoder_address), endpoint.prepare(cache, page_bytes=PAGE_BYTES)
        endpoint.send(decoder, READY, b"")
        next_job = endpoint.irecv(source=decoder)
        writes: dict[weftline.Handle[None], Pages] = {}
        while True:
            weftline.wait_any([next_job, *writes])
            for write in [write for write in writes if write.done()]:
                free += writes.pop(write).tolist()
                try:
                    write.wait()
                except weftline.RefusedError:
                    print("a late write was refused", flush=True)
            if not next_job.done():
                continue
            message, envelope = next_job.wait()
            if envelope.tag == STOP:
                return
            next_job, jobs = endpoint.irecv(source=decoder), jobs + 1
            (request, attempt), keys, theirs = np.split(np.frombuffer(message, np.uint64), [2, 2 + LAYERS])
            if jobs == UNLUCKY and mishap == "late":
                time.sleep(1.2 * PATIENCE)
            while len(free) < len(theirs):
                free += writes.pop(weftline.wait_any(writes)).tolist()
            ours = take(free, len(theirs))
            for layer, state in zip(cache, attention_state(int(request), len(ours)), strict=True):
                layer[ours] = state
            write = plan.iput(decoder, weftline.Keys(keys.tolist()), ours, theirs, notify=int(attempt))
            writes[write] = ours
            if jobs == UNLUCKY and mishap == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            if jobs == UNLUCKY and mishap == "cut":
                cut_connections()


@dataclass
class Attempt:
    request: int
    prefiller: weftline.Peer
    pages: Pages
    grant: weftline.Grant
    deadline: float


class Decoder:
    def __init__(self, endpoint: weftline.Endpoint, prefillers: list[weftline.Peer]) -> None:
        self.endpoint, self.prefillers, self.cache = endpoint, prefillers, new_cache()
        self.regions = [endpoint.register(layer, "w") for layer in self.cache]
        self.free, self.waiting, self.attempts = shuffled_pages(), deque(range(REQUESTS)), 0
        self.filling: dict[int, Attempt] = {}
        self.decoding: deque[Attempt] = deque()
        self.outcomes: Counter[str] = Counter()

    def admit(self) -> None:
        request, self.attempts = self.waiting.popleft(), self.attempts + 1
        load = Counter(attempt.prefiller for attempt in self.filling.values())
        prefiller = min(self.prefillers, key=load.__getitem__)
        pages, grant = take(self.free, 1 + request % 30), self.endpoint.grant(self.regions)
        self.filling[self.attempts] = Attempt(request, prefiller, pages, grant, time.monotonic() + PATIENCE)
        words = np.array([request, self.attempts, *map(int, grant.keys)], np.uint64)
        self.endpoint.isend(prefiller, JOB, [words, pages])

    def check(self, attempt: Attempt) -> None:
        found = [layer[attempt.pages] for layer in self.cache]
        if not np.array_equal(found, attention_state(attempt.request, len(attempt.pages))):
            raise SystemExit(f"request {attempt.request} has the wrong cache")

    def outcome(self, number: int, attempt: Attempt) -> str | None:
        try:
            if self.endpoint.poll_notification(number, source=attempt.prefiller):
                return "served"
        except weftline.PeerFailedError:
            self.prefillers = [peer for peer in self.prefillers if peer != attempt.prefiller]
            return "lost their prefiller"
        return "timed out" if time.monotonic() > attempt.deadline else None

    def step(self) -> None:
        while self.waiting and len(self.filling) + len(self.decoding) < AT_ONCE:
            self.admit()
        for number, attempt in list(self.filling.items()):
            if (outcome := self.outcome(number, attempt)) is None:
                continue
            self.filling.pop(number).grant.revoke()
            self.outcomes[outcome] += 1
            if outcome == "served":
                self.check(attempt)
                attempt.deadline = time.monotonic() + DECODE_SECONDS
                self.decoding.append(attempt)
            else:
                self.free += attempt.pages.tolist()
                self.waiting.appendleft(attempt.request)
        while self.decoding and self.decoding[0].deadline < time.monotonic():
            self.check(finished := self.decoding.popleft())
            self.free += finished.pages.tolist()
        # Stands for a step of the model.
        time.sleep(0.001)


def decode() -> None:
    with weftline.Endpoint() as endpoint:
        context = multiprocessing.get_context("spawn")
        processes = [context.Process(target=prefill, args=(endpoint.address, each)) for each in MISHAPS]
        for process in processes:
            process.start()
        decoder = Decoder(endpoint, [endpoint.recv(READY, timeout=60)[1].peer for _ in processes])
        while decoder.waiting or decoder.filling or decoder.decoding:
            decoder.step()
        for prefiller in decoder.prefillers:
            endpoint.send(prefiller, STOP, b"")
        for process in processes:
            process.join()
        for outcome, count in decoder.outcomes.items():
            print(f"{count} requests {outcome}")
        print(f"{endpoint.counters()['failovers']} failovers; every page was right")


if __name__ == "__main__":
    decode()
