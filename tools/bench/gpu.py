"""How long a save stops a GPU, beside `dcp.async_save` at its best."""

import statistics
from collections.abc import Callable
from pathlib import Path

import fbgemm_gpu
import torch
import torch.distributed as dist
from torch import Tensor, nn

import deltastore
from bench.measuring import Report, discard, duration, repeats, seconds, size, timing
from bench.peers import async_stalls
from bench.workloads import BATCH, CRITEO, STEPS, Workload
from deltastore.trackers import Scan


def on_gpu(report: Report, folder: Path, scale: float) -> None:
    if not torch.cuda.is_available():
        print("\nSkipped the part `gpu`: there is no CUDA device.")
        return
    if fbgemm_gpu.__variant__ == "cuda":
        dlrm(report, folder, [max(3, int(rows * scale)) for rows in CRITEO])
    else:
        print("\nSkipped the DLRM on a GPU: it needs FBGEMM's CUDA build.")
    plain_table(report, folder, int(4_000_000 * scale))


def dlrm(report: Report, folder: Path, sizes: list[int]) -> None:
    if dist.is_initialized():  # An earlier part's group, which is for the CPU.
        dist.destroy_process_group()
    work = Workload(sizes, 16, torch.device("cuda", 0))
    report.table(f"{torch.cuda.get_device_name()}, the DLRM", "Measure", "Result")

    def next_steps() -> Callable[[], object]:
        batches = [work.features() for _ in repeats(STEPS)]
        return lambda: list(map(work.step, batches))

    measure(report, folder, work.model, work.optimizer, work.tensors(), next_steps)


def plain_table(report: Report, folder: Path, rows: int) -> None:
    model = nn.Embedding(rows, 64, sparse=True, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    title = f"{torch.cuda.get_device_name()}, a plain table of {rows:,} x 64"
    report.table(title, "Measure", "Result")

    def steps() -> None:
        for _ in repeats(STEPS):
            optimizer.zero_grad()
            model(torch.randint(rows, (BATCH,), device="cuda")).sum().backward()
            optimizer.step()

    measure(report, folder, model, optimizer, model.state_dict(), lambda: steps)


def measure(
    report: Report,
    folder: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    tensors: dict[str, Tensor],
    next_steps: Callable[[], Callable[[], object]],
) -> None:
    """`next_steps` prepares the batches between two saves, and returns the way to train on them."""
    url, bare, tracked = folder / "store", [], []
    for _ in repeats(7):
        bare.append(until_idle(next_steps()))
        with deltastore.Checkpointer(model, url, optimizer=optimizer):
            tracked.append(until_idle(next_steps()))
    alone, attached = statistics.median(bare), statistics.median(tracked)
    with deltastore.Checkpointer(model, url, optimizer=optimizer) as checkpointer:
        full = checkpointer.save(0).result()
        until_idle(next_steps())
        versions, beside = [], []
        for _ in repeats(9):
            steps = next_steps()
            future = checkpointer.save(0)
            beside.append(until_idle(steps))
            versions.append(future.result())
        restore = seconds(checkpointer.restore)
        with timing(Scan, "run") as scans:
            for _ in repeats(5):
                checkpointer.save(0).result()
    scan = statistics.median(scans)
    read = min(until_idle(lambda: list(map(torch.sum, tensors.values()))) for _ in repeats(5))
    discard(url)
    stall, durable, rows = (
        statistics.median(getattr(version, name) for version in versions)
        for name in ("stall", "duration", "rows")
    )
    report.row("The model", size(sum(tensor.nbytes for tensor in tensors.values())))
    report.row("A step", f"{duration(alone / STEPS)}, and {duration(attached / STEPS)} tracked")
    report.row(f"Stall of a delta of {rows:,.0f} rows", duration(stall))
    report.row("That delta is durable after", duration(durable))
    report.row(
        f"The {STEPS} steps beside it",
        f"{duration(statistics.median(beside))}, against {duration(attached)} with no save",
    )
    report.row(
        "A full save", f"stall {duration(full.stall or 0)}, durable {duration(full.duration or 0)}"
    )
    report.row(f"Restore of that and {len(versions)} deltas", duration(restore))
    report.row("The scan, against a bare read", f"{duration(scan)} against {duration(read)}")
    theirs = statistics.median(async_stalls(tensors, folder / "peer", 1 + len(repeats(3)))[1:])
    report.row(
        "Stall of `dcp.async_save`", f"{duration(theirs)}, or {theirs / stall:.3g} times a delta's"
    )


def until_idle(action: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    return seconds(lambda: (action(), torch.cuda.synchronize()))
