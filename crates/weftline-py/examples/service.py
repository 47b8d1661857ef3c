"""An asyncio service that doubles arrays, and a client with many calls in flight."""

import asyncio
import secrets

import numpy as np

from weftline import aio

PORT = 1


async def double(request: aio.Request) -> None:
    values = np.empty(request.nbytes // 4, np.float32)
    await request.read_into(values)
    await request.reply(b"done", values * 2)


async def serve(server: aio.Server) -> None:
    async with asyncio.TaskGroup() as handlers:
        async for request in server:
            handlers.create_task(double(request))


async def main() -> None:
    key = secrets.token_bytes(16)
    async with aio.Endpoint() as there, aio.Endpoint() as here:
        with there.listen("127.0.0.1:0", key=key) as listener, there.serve(PORT) as server:
            serving = asyncio.create_task(serve(server))
            peer = await here.connect(f"127.0.0.1:{listener.port}", key=key)

            rows = np.arange(16 * 100_000, dtype=np.float32).reshape(16, -1)
            results = np.empty_like(rows)
            calls = [here.call(peer, PORT, b"double", row, into=out) for row, out in zip(rows, results)]
            await asyncio.gather(*calls)
        await serving
        if not np.array_equal(results, rows * 2):
            raise SystemExit("the results are wrong")
        print(f"{len(calls)} calls doubled {rows.nbytes} bytes over {here.blocking.links(peer)[0]}")


if __name__ == "__main__":
    asyncio.run(main())
