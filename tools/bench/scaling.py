"""How the cost of a save follows the rows that changed, and nothing else."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import zarr
from torch import nn
from zarr.codecs import BloscCodec, Crc32cCodec

import deltastore
from bench.history import settle
from bench.measuring import (
    Report,
    discard,
    duration,
    extra_memory,
    median_seconds,
    repeats,
    seconds,
    size,
    timing,
)
from bench.workloads import Workload

CODECS = [BloscCodec(cname="zstd", clevel=1, shuffle="shuffle", blocksize=512 << 10), Crc32cCodec()]


def medians(versions: list[deltastore.Version]) -> tuple[float, float, float]:
    stall, durable, written = (
        statistics.median(getattr(version, name) for version in versions)
        for name in ("stall", "duration", "bytes")
    )
    return stall, durable, written


def cells(versions: list[deltastore.Version]) -> list[str]:
    stall, durable, written = medians(versions)
    return [duration(stall), duration(durable), size(written)]


def small_deltas(url: str, options: Mapping[str, Any] | None = None) -> tuple[float, float]:
    """Seconds for one commit of 26 tables of 1,000 rows, and for zarr-python to write the same."""
    random, steps = np.random.default_rng(0), iter(range(99))
    ids = np.sort(random.choice(10**7, 1000, replace=False))
    columns: dict[str, Any] = {
        "weight": random.random((1000, 16), np.float32),
        "momentum1": random.random(1000, np.float32),
    }
    tables = {f"t{at}": deltastore.Rows(ids, columns) for at in range(26)}
    store = deltastore.DeltaStore(f"{url}/ours", storage_options=options)

    def with_zarr() -> None:
        root = zarr.open_group(
            f"{url}/zarr{next(steps)}", mode="w", storage_options=dict(options) if options else None
        )
        for name in tables:
            group = root.create_group(name)
            for key, values in {"ids": ids, **columns}.items():
                group.create_array(key, data=values, chunks=values.shape, compressors=CODECS)

    ours = median_seconds(lambda: store.commit(tables, step=0), 9)
    return ours, median_seconds(with_zarr, 5, discard)


def one_table(report: Report, folder: Path, scale: float) -> None:
    rows = int(4_000_000 * scale)
    work, url, peer = Workload([rows], 64), folder / "store", folder / "peer"
    ((weight, _),) = work.columns()
    whole = median_seconds(
        lambda: dcp.save(work.state(), checkpoint_id=peer), after=lambda: discard(peer)
    )
    array = zarr.create_array(peer, data=weight.numpy(), chunks=(16384, 64), compressors=CODECS)
    discard()
    header = ["Rows changed", "Stall", "Durable", "Bytes", "Zarr in place (weights only, no fsync)"]
    report.table(
        f"One table of {rows:,} x 64, which `dcp.save` writes in {duration(whole)}", *header
    )
    with deltastore.Checkpointer(work.model, url, maintain=False) as checkpointer:
        checkpointer.save(0).result()
        for share in (0.001, 0.01, 0.1, 1.0):
            versions, fulls = [], []
            for _ in repeats(5):
                (ids,) = work.touch(int(rows * share))
                versions.append(checkpointer.save(0).result())
                if share == 1:  # In turn, and in the same circumstances.
                    work.touch(rows)
                    fulls.append(checkpointer.save(0, full=True).result())
            stall, durable, _ = medians(versions)
            index: Any = slice(None) if share == 1 else ids.numpy()
            in_place = seconds(lambda: array.set_orthogonal_selection(index, weight.numpy()[index]))
            discard()
            report.row(f"{share:.1%}", *cells(versions), duration(in_place))
            for name, value in {
                "deltastore, durable": durable,
                "deltastore, stall": stall,
                "Zarr in place": in_place,
                "dcp.save": whole,
            }.items():
                report.curves.setdefault(name, {})[share * 100] = value
        report.row("a full save", *cells(fulls), "")
    with deltastore.Checkpointer(work.model, url, track="marks", start_over=True) as marking:
        marking.save(0).result()
        versions = []
        for _ in repeats(5):
            work.touch(rows // 100)
            versions.append(marking.save(0).result())
        report.row('1.0%, with `track="marks"`', *cells(versions), "")
    store, objects = deltastore.DeltaStore(url), sum(map(Path.is_file, url.glob("layers/1-*/**/*")))
    peak = extra_memory(lambda: store.changes(1, top=5))
    print(f"\nA full save is {objects + 1} objects. `changes(top=5)` takes {size(peak)}.")
    discard(url, peer)


def growth(report: Report, folder: Path, scale: float) -> None:
    header = ["Stall", "Durable", "Bytes", "Restore", "With `maintain=False`"]
    report.table("Growth, with 26,000 rows changed per save", "Case", *header)
    rows = max(10_000, int(100_000 * scale))
    for title, sizes, saves in [
        (f"26 tables of {rows:,} x 16, 10 deltas", [rows] * 26, 10),
        ("ten times the rows", [rows * 10] * 26, 10),
        ("ten times the deltas", [rows] * 26, 100),
        ("the same rows in ten times the tables", [rows // 10] * 260, 10),
    ]:
        work, versions, restores = Workload(sizes, 16), [], []
        for maintain in (True, False):
            with deltastore.Checkpointer(work.tables, folder / "store", maintain=maintain) as saver:
                saver.save(0).result()
                for _ in repeats(saves):
                    work.touch(26_000 // len(sizes))
                    versions.append(saver.save(0).result())
                    settle(saver)
                restores.append(median_seconds(saver.restore, 5))
            discard(folder / "store")
        report.row(title, *cells(versions[-9:]), *map(duration, restores))


def many_tables(report: Report, folder: Path, scale: float) -> None:
    report.table(
        "Many plain tables of 1,000 x 16", "Tables", "A step", "Untracked", "Stall", "Durable"
    )
    costs = []
    for count in (100, 1000) if scale > 0.01 else (2, 20):
        model = nn.ModuleList(nn.Embedding(1000, 16, sparse=True) for _ in range(count))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.stack([table(torch.randint(1000, (32,))).sum() for table in model]).sum().backward()
        alone, steps, versions = [], [], []
        for _ in repeats(5):
            alone.append(median_seconds(optimizer.step))
            with deltastore.Checkpointer(model, folder / "store", optimizer=optimizer):
                steps.append(median_seconds(optimizer.step))
        with deltastore.Checkpointer(model, folder / "store", optimizer=optimizer) as checkpointer:
            checkpointer.save(0).result()
            for _ in repeats(15):
                optimizer.step()
                versions.append(checkpointer.save(0).result())
                settle(checkpointer)
        bare = statistics.median(alone)
        step, (stall, durable, _) = statistics.median(steps), medians(versions)
        report.row(f"{count:,}", *map(duration, (step, bare, stall, durable)))
        costs.append(step + durable)
        discard(folder / "store")
    print(f"\nTen times the tables make a step and a save cost {costs[1] / costs[0]:.1f}x as much.")


def requests_to_restore(url: str, options: Mapping[str, Any]) -> int:
    """Counts what the S3 client sends, for a full layer and 10 deltas of 26 small tables."""
    from aiobotocore.endpoint import AioEndpoint

    work = Workload([10_000] * 26, 16)
    with deltastore.Checkpointer(work.tables, url, storage_options=options) as checkpointer:
        for _ in repeats(11):
            work.touch(100)
            checkpointer.save(0).result()
        settle(checkpointer)
        with timing(AioEndpoint, "_send") as calls:
            checkpointer.restore()
    return len(calls)


def on_s3(report: Report, url: str, options: Mapping[str, Any], scale: float) -> None:
    rows = int(1_000_000 * scale)
    work = Workload([rows], 64)
    ours, theirs = small_deltas(url, options)  # First, to warm the server up.
    report.table(f"S3 on loopback, one table of {rows:,} x 64", "Measure", "Result")
    with deltastore.Checkpointer(
        work.tables, f"{url}/store", storage_options=options
    ) as checkpointer:
        full, versions = checkpointer.save(0).result(), []
        for _ in repeats(5):
            work.touch(rows // 100)
            versions.append(checkpointer.save(0).result())
        settle(checkpointer)
        stall, durable, _ = medians(versions)
        report.row("Full save", f"durable in {duration(full.duration or 0)}")
        report.row("Delta of 1%", f"stall {duration(stall)}, durable in {duration(durable)}")
        report.row("Restore of those 6 layers", duration(median_seconds(checkpointer.restore)))
    requests = requests_to_restore(f"{url}/small", options)
    report.row("Requests to restore a full layer and 10 deltas of 26 small tables", str(requests))
    report.row(
        "A commit of 26 small deltas", f"{duration(ours)}; zarr-python takes {duration(theirs)}"
    )
