"""What other tools, and the bare hardware, make of the same model."""

import contextlib
import os
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import google_crc32c
import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from numcodecs import blosc
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torchrec.distributed.model_tracker.types import DeltaTrackerConfig

import deltastore
from bench.measuring import Note, discard, duration, median_seconds, repeats, seconds, size
from bench.workloads import STEPS, Workload
from deltastore.storage import codecs
from deltastore.storage.parallel import CORES


@contextlib.contextmanager
def async_saver(tensors: dict[str, Any], path: Path) -> Iterator[Callable[[], Future[Any]]]:
    """`dcp.async_save` with one stager. The first call finds it no memory.

    For plain tensors: it raises on TorchRec's ShardedTensors. Staging ends before the call returns,
    because a fused backward writes to the tables.
    """
    on_gpu = any(tensor.is_cuda for tensor in tensors.values())
    options = StagingOptions(
        use_pinned_memory=on_gpu,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=on_gpu,
    )
    stager = DefaultStager(options)

    def call() -> Any:
        future = dcp.async_save(tensors, checkpoint_id=path, async_stager=stager, no_dist=True)
        if on_gpu:
            torch.cuda.synchronize()
        return future

    # In torch 2.11, a stager drops its memory after each call, and raises on the next.
    with mock.patch.object(stager._state_dict_stager, "close"):
        yield call
    stager.close()


def async_stalls(tensors: dict[str, Any], path: Path, calls: int) -> list[float]:
    stalls, pending = [], []
    with async_saver(tensors, path) as async_save:
        for _ in range(calls):
            stalls.append(seconds(lambda: pending.append(async_save())))
            pending.pop().result()
            discard(path)
    return stalls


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
    (chunk,) = weight_chunks(*path.glob("layers/*"))
    frame, raw = chunk[:-4], rows.view(np.uint8).reshape(-1)  # Less its checksum.
    spare = np.ones((CORES, 64, len(raw)), np.uint8)
    work_on: dict[str, Callable[[Any], object]] = {
        "Copying in memory": lambda out: np.copyto(out, raw),
        "The checksum": lambda _: google_crc32c.value(chunk),
        "Decoding": lambda out: blosc.decompress(frame, out),
        "Encoding": lambda _: codecs.encode(raw, "zstd", 4),
    }
    with ThreadPoolExecutor(CORES) as pool:
        for name, action in work_on.items():
            taken = median_seconds(lambda: list(pool.map(lambda own: [*map(action, own)], spare)))
            yield f"{name}, on all cores", f"{size(spare.nbytes / taken)}/s of rows"
    discard(path)


def weight_chunks(layer: Path) -> Iterator[bytes]:
    """Those in the layer's bundles."""
    for path in layer.glob("*.zip"):
        with zipfile.ZipFile(path) as bundle:
            yield from (bundle.read(name) for name in bundle.namelist() if "/weight/c." in name)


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
