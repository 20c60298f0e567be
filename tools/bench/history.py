"""What a long history costs, with and without maintenance, and state that has many small parts."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import deltastore
from bench.measuring import (
    COMPACT,
    Report,
    discard,
    duration,
    in_turn,
    median_seconds,
    python,
    repeats,
    seconds,
    size,
)

_random = torch.Generator()  # A restore sets the global one back.


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def tables(count: int, rows: int) -> nn.ModuleList:
    return nn.ModuleList(nn.Embedding(rows, 16) for _ in range(count))


def change(model: nn.ModuleList, rows: int) -> None:
    for weight in model.parameters():
        weight.data[torch.randint(len(weight), (rows,), generator=_random)] += 1


def settle(checkpointer: deltastore.Checkpointer) -> None:
    """As the pause between two saves of a real job does."""
    checkpointer.wait()
    checkpointer._saver._context.maintenance.finish()


def maintained(report: Report, folder: Path, scale: float) -> None:
    header = [
        "Restore, against compacted",
        "At worst",
        "Rewrites of a byte",
        "Store, against saves",
    ]
    report.table("Default maintenance", "Model", "Saves", "Rows changed", *header)
    for count, rows, changed, saves in [
        (1, 1000, 10, 600),
        (2, 100_000, 50, 600),
        (26, 100_000, 1000, 200),
        (300, 1000, 30, 60),
        (1, 4_000_000, 60_000, 100),
    ]:
        rows, url = max(100, int(rows * scale)), folder / "store"
        model, ratios, merged, saved, peak = tables(count, rows), [], dict[Path, int](), [], 0.0
        with (
            deltastore.Checkpointer(model, url) as checkpointer,
            deltastore.Checkpointer(tables(count, rows), folder / "compacted") as reader,
        ):
            reader.save(0).result()
            for step in repeats(saves):
                change(model, changed)
                saved.append(checkpointer.save(step).result().bytes)
                settle(checkpointer)
                merged |= {p: bytes_in(p) for p in url.glob("merged/*") if p not in merged}
                if step % 7 == 1:
                    ours, theirs = in_turn(partial(reader.restore, source=url), reader.restore, 5)
                    ratios.append(ours / theirs)
                    peak = max(peak, bytes_in(url) / sum(saved))
        report.row(
            f"{count} x {rows:,} x 16",
            *(
                str(saves),
                f"{changed:,} each",
                f"{sum(ratios) / len(ratios):.2f}x",
                f"{max(ratios):.2f}x",
            ),
            *(f"{sum(merged.values()) / sum(saved[1:]):.1f}", f"at most {peak:.2f}x"),
        )
        discard(url, folder / "compacted")


def row_history(url: Path) -> None:
    list(deltastore.DeltaStore(url).history("0", [50_000]))


def long_history(report: Report, folder: Path) -> None:
    header = [
        "Restore",
        "`changes` over all",
        "`history` of a row",
        "`verify`",
        "`copy`",
        "`erase` of a row",
    ]
    report.table("Two tables of 100,000 x 16, 100 rows each per save", "Versions", *header)
    for saves, maintain in ((200, True), (500, False), (500, True), (5000, True)):
        model, url = tables(2, 100_000), folder / "store"
        with deltastore.Checkpointer(model, url, maintain=maintain) as checkpointer:
            for step in repeats(saves):
                change(model, 100)
                checkpointer.save(step)
            settle(checkpointer)
            restore = median_seconds(checkpointer.restore)
        store = deltastore.DeltaStore(url)
        times = [
            median_seconds(partial(store.changes, 1)),
            median_seconds(partial(row_history, url)),
            seconds(store.verify),
        ]
        times.append(seconds(partial(store.copy, folder / "copy")))
        times.append(seconds(partial(store.erase, {"0": [50_000]})))
        name = f"{saves:,}" + ("" if maintain else ", with `maintain=False`")
        report.row(name, *map(duration, (restore, *times)))
        discard(url, folder / "copy")


class Holder:
    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


def many_small_parts(report: Report, folder: Path, scale: float) -> None:
    report.table("State with many small parts", "Case", "Result")
    url = folder / "store"

    def two_saves(state: dict[str, Any]) -> deltastore.Version:
        discard(url)
        with deltastore.Checkpointer(tables(1, 100), url, state={"x": Holder(state)}) as saver:
            return [saver.save(step).result() for step in range(2)][1]

    for count in (int(2500 * scale), int(5000 * scale)):
        two_saves({str(at): torch.randn(50) for at in range(count)})
        taken = seconds(deltastore.DeltaStore(url).compact)
        report.row(f"Compacting a `state=` of {count:,} small tensors", duration(taken))
    words = int(2_000_000 * scale)
    delta = two_saves({f"word{at}": at for at in range(words)})
    load = median_seconds(partial(deltastore.load, tables(1, 100), url))
    _, peak = python("-c", COMPACT, url)
    report.row(
        f"An unchanged `dict` of {words:,} entries in `state=`",
        f"a delta is {size(delta.bytes)} and stalls {duration(delta.stall or 0)}; `load` takes "
        f"{duration(load)}; compacting peaks at {peak / 2**20:.0f} MiB",
    )
    for count, maintain in itertools.product((100, 1000), (False, True)):
        discard(url)
        model = tables(max(2, int(count * scale)), 500)
        with deltastore.Checkpointer(model, url, maintain=maintain) as checkpointer:
            for step in repeats(21):
                change(model, 20)
                checkpointer.save(step)
            settle(checkpointer)
            name = f"Restoring 21 versions of {count:,} small tables"
            name += "" if maintain else ", with `maintain=False`"
            report.row(name, duration(median_seconds(checkpointer.restore)))
    discard(url)
    model, store = tables(1, max(100, int(4_000_000 * scale))), deltastore.DeltaStore(url)
    with deltastore.Checkpointer(model, url) as checkpointer:
        for step in range(3):
            change(model, 5)
            checkpointer.save(step)
    before = median_seconds(partial(store.changes, 2, 3))
    store.compact()
    after = median_seconds(partial(store.changes, 2, 3))
    report.row(
        "`changes` of 5 rows, before and after compacting", f"{duration(before)}; {duration(after)}"
    )
