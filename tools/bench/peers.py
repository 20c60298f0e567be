"""What other tools, and the bare hardware, make of the same model."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from numcodecs import blosc
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig

import deltastore
from bench.measuring import Note, discard, duration, median_seconds, repeats, seconds, size
from bench.workloads import STEPS, Workload


def async_stall(tensors: dict[str, Any], path: Path) -> float:
    """For plain tensors: `dcp.async_save` raises on TorchRec's ShardedTensors."""
    pending: list[Any] = []
    return median_seconds(
        lambda: pending.append(dcp.async_save(tensors, checkpoint_id=path)),
        after=lambda: (pending.pop().result(), discard(path)),
    )


def single_files(work: Workload, path: Path) -> Iterator[Note]:
    tensors = work.tensors()
    apart = {key: tensor.clone() for key, tensor in tensors.items()}  # They refuse views.
    peers: dict[str, tuple[Any, Any]] = {
        "`torch.save`": (torch.save, torch.load),
        "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    }
    for name, (write, read) in peers.items():
        saved = seconds(lambda: write(apart, path))
        loaded = seconds(lambda: [tensors[key].copy_(t) for key, t in read(path).items()])
        yield f"{name} (no fsync)", f"save {duration(saved)}, load {duration(loaded)}"
        discard(path)


def bare_gather(work: Workload, batches: list[Any]) -> float:
    ids = torch.cat([batch.values().view(len(work.sizes), -1) for batch in batches], dim=1)
    unique = [torch.from_numpy(np.unique(row.numpy())) for row in ids]
    jobs = [
        (column, index, column.new_zeros((len(index), *column.shape[1:])))
        for columns, index in zip(work.columns(), unique, strict=True)
        for column in columns
    ]
    return seconds(lambda: [torch.index_select(c, 0, index, out=out) for c, index, out in jobs])


def limits(work: Workload, path: Path) -> Iterator[Note]:
    """What the disk and the codec can do, with nothing else in the way."""
    weights = max((w for w, _ in work.columns()), key=len).numpy()
    with open(path, "wb") as file:
        writing = seconds(lambda: [*map(file.write, [weights.data] * 3), os.fsync(file.fileno())])
    yield "The disk: one file, written and fsynced", f"{size(3 * weights.nbytes / writing)}/s"
    discard(path)
    blosc.use_threads, rows = False, weights[: 1 << 16]
    table = deltastore.Rows(np.arange(len(rows)), {"weight": rows})
    deltastore.DeltaStore(path).commit({"t": table}, step=0)
    (chunk,) = path.glob("layers/*/t/weight/c.*")
    frames = {
        "Decoding a chunk, on one core": chunk.read_bytes()[:-4],  # Less its checksum.
        "The same for Blosc's own encoder": blosc.compress(rows, b"zstd", 1, 1, 1 << 19, 4),
    }
    for name, frame in frames.items():
        decode = partial(blosc.decompress, frame, rows.copy())
        yield name, f"{size(rows.nbytes / median_seconds(decode, 25))}/s"
    discard(path)


def stock_tracker(work: Workload, batches: list[Any], step: float) -> Note:
    """Run it last, because it cannot be removed."""
    before = work.lookup_seconds(batches * 3)
    tracker = work.model.init_torchrec_delta_tracker(DeltaTrackerConfig())
    cost = work.lookup_seconds([work.features() for _ in repeats(STEPS)]) - before
    read = duration(seconds(tracker.get_unique))
    return (
        "TorchRec's `ModelDeltaTracker`, ids only (stores nothing)",
        f"{cost / step:.1%} of the step, and {read} to list the ids of {STEPS} steps",
    )
