"""Moves a paged key-value cache from a prefill process to a decode process.

Each side keeps its cache in pages, wherever they happened to be free. The decoder names the pages that
it has set aside for a request; the prefiller writes every layer's pages there with one put, and the
decoder hears of it once. With PyTorch tensors on a GPU in place of the arrays, the calls are the same.
"""

import multiprocessing

import numpy as np
from numpy.typing import NDArray

import weftline

LAYERS, PAGES, PAGE_TOKENS, HEAD_VALUES = 8, 128, 16, 128
# For each layer and page, the keys and then the values of its tokens.
SHAPE = (LAYERS, PAGES, 2, PAGE_TOKENS, HEAD_VALUES)
PAGE_BYTES = 2 * PAGE_TOKENS * HEAD_VALUES * 2
JOB = 1

Pages = NDArray[np.int64]


def attention_state(request: int, pages: int) -> NDArray[np.float16]:
    """Stands for a model's forward pass over the request's prompt."""
    return np.random.default_rng(request).random((LAYERS, pages, *SHAPE[2:]), np.float32).astype(np.float16)


def offsets(pages: Pages) -> Pages:
    """Where these pages are in a cache, layer by layer."""
    return ((np.arange(LAYERS)[:, None] * PAGES + pages) * PAGE_BYTES).ravel()


def prefill(decoder_address: weftline.Address, key: weftline.Key) -> None:
    cache = np.zeros(SHAPE, np.float16)
    with weftline.Endpoint() as endpoint:
        decoder = endpoint.peer(decoder_address)
        endpoint.send(decoder, JOB, b"ready")
        while True:
            table, job = endpoint.recv(JOB, source=decoder)
            if job.data is None:
                return
            theirs = np.frombuffer(table, np.int64)
            ours = np.random.default_rng().permutation(PAGES)[: len(theirs)]
            cache[:, ours] = attention_state(job.data, len(ours))
            pieces = np.column_stack(
                [offsets(ours), offsets(theirs), np.full(LAYERS * len(ours), PAGE_BYTES)]
            )
            endpoint.put(decoder, key, cache, pieces=pieces, notify=job.data)


def decode() -> None:
    cache = np.zeros(SHAPE, np.float16)
    with weftline.Endpoint() as endpoint, endpoint.register(cache, "w") as region:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=prefill, args=(endpoint.address, region.key))
        process.start()
        prefiller = endpoint.recv(JOB, timeout=60)[1].peer

        free = np.random.default_rng().permutation(PAGES)
        tables = dict(enumerate(np.split(free, [5, 45, 64, 100])[:-1]))
        for request, pages in tables.items():
            endpoint.send(prefiller, JOB, pages, data=request)
        endpoint.send(prefiller, JOB, b"")

        for _ in tables:
            arrival = endpoint.notification(timeout=60)
            pages = tables[arrival.data]
            if not np.array_equal(cache[:, pages], attention_state(arrival.data, len(pages))):
                raise SystemExit(f"request {arrival.data} has the wrong cache")
            print(f"request {arrival.data}: {len(pages)} pages in {LAYERS} layers, {arrival.nbytes} bytes")
        process.join()


if __name__ == "__main__":
    decode()
