"""The S3 server behind a link that adds 30 ms to each request, and gives a connection 100 MB/s."""

import asyncio
import contextlib
import multiprocessing
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import deltastore
from bench.history import settle
from bench.measuring import Report, duration, repeats, seconds
from bench.workloads import Workload

DELAY, BYTES_PER_SECOND = 0.03, 100e6
_ROWS_BYTES = 1 << 20  # No other reply of this store's is as large.


class Request(NamedTuple):
    start: float
    end: float
    bytes: int


async def _serve(port: int, pipe: Connection) -> None:
    """Sends its own port, and then for each message the requests since the last."""
    log: list[list[Any]] = []

    async def connect(client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        server, to_server = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        current: list[list[Any]] = []

        async def requests() -> None:
            while data := await client.read(1 << 20):
                if not current or current[0][2]:  # The last one has been answered.
                    current[:] = [[time.monotonic(), time.monotonic(), 0]]
                    log.append(current[0])
                    await asyncio.sleep(DELAY)
                to_server.write(data)
                await asyncio.gather(to_server.drain(), asyncio.sleep(len(data) / BYTES_PER_SECOND))
            to_server.close()

        async def replies() -> None:
            while data := await server.read(1 << 20):
                request = current[0]
                request[2] += len(data)
                due = request[0] + DELAY + request[2] / BYTES_PER_SECOND
                await asyncio.sleep(due - time.monotonic())
                request[1] = time.monotonic()
                to_client.write(data)
                await to_client.drain()
            to_client.close()

        await asyncio.gather(requests(), replies(), return_exceptions=True)

    listener = await asyncio.start_server(connect, "127.0.0.1", 0)
    pipe.send(listener.sockets[0].getsockname()[1])
    while True:
        await asyncio.to_thread(pipe.recv)
        pipe.send(log)
        log.clear()


def _run(port: int, pipe: Connection) -> None:
    asyncio.run(_serve(port, pipe))


@contextlib.contextmanager
def slow_link(port: int) -> Iterator[tuple[int, Connection]]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_run, args=(port, theirs))
    process.start()
    try:
        yield ours.recv(), ours
    finally:
        process.kill()
        process.join()


def round_trips_before_rows(requests: list[Request]) -> int:
    """The longest run of requests in which each began after the one before had ended."""
    first = min((each.start for each in requests if each.bytes > _ROWS_BYTES), default=float("inf"))
    depths: dict[Request, int] = {}
    for request in sorted(each for each in requests if each.end < first):
        depths[request] = 1 + max(
            (n for r, n in depths.items() if r.end < request.start), default=0
        )
    return max(depths.values(), default=0)


def far_away(report: Report, url: str, options: Mapping[str, Any], scale: float) -> None:
    rows = max(1000, int(500_000 * scale))
    work, port = Workload([rows] * 4, 64), int(options["endpoint_url"].rpartition(":")[2])
    report.table(f"S3 with latency, four tables of {rows:,} x 64", "Measure", "Result")
    with slow_link(port) as (near, pipe):
        slow = {**options, "endpoint_url": f"http://127.0.0.1:{near}"}
        with deltastore.Checkpointer(
            work.tables, f"{url}/far", storage_options=slow
        ) as checkpointer:
            versions = []
            for _ in repeats(11):
                work.touch(rows // 1000)
                versions.append(checkpointer.save(0).result())
                settle(checkpointer)
            checkpointer.restore()  # It opens the connections.
            pipe.send(None)
            pipe.recv()
            taken = seconds(checkpointer.restore)
            pipe.send(None)
            requests = [Request(*each) for each in pipe.recv()]
    large = [each for each in requests if each.bytes > _ROWS_BYTES]
    at_once = max((sum(r.start <= each.start < r.end for r in large) for each in large), default=0)
    report.row("Full save", f"durable in {duration(versions[0].duration or 0)}")
    report.row("Delta of 0.1%", f"durable in {duration(versions[-1].duration or 0)}")
    report.row("Restore after 10 deltas", f"{duration(taken)}, in {len(requests)} requests")
    report.row("Round trips in a row before its rows flow", str(round_trips_before_rows(requests)))
    report.row("Connections that carry rows at once", str(at_once))
