"""Writes a store of each kind, which between them use all of the format, and what they must hold.

A new format version gets a new archive, and the old ones stay as they are:

    python -m tests.promises.golden_stores tests/promises/format-4.tar.xz
"""

import contextlib
import io
import sys
import tarfile
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from torchrec.distributed.model_tracker.types import UpdateMode

from deltastore import DeltaStore, Publisher, Rows, TrackerStore
from deltastore.cli import main
from tests.promises import golden_edits, golden_life
from tests.promises.golden_job import EXTRA, Job
from tests.support.processes import on_ranks

ODD_NAMES = ["", "__a/b.ü", "zarr.json", "long" * 60]
DTYPES = [
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
]


def write(folder):
    """`expected.pt` never passes through deltastore. Its `tables` are by store, then by version."""
    ranks = on_ranks(2, _train, folder)
    tables = {**ranks[0][0], "rows": _commit(folder / "rows")}
    _track(folder / "tracker")
    for out in ("export.zarr", "model.pt"):
        assert not main(["restore", f"{folder}/checkpoints", f"{folder}/{out}", "--version", "3"])
    assert not main(["import", f"{folder}/model.pt", f"{folder}/imported"])
    (folder / "model.pt").unlink()
    torch.save({"tables": tables, "states": [rank[1] for rank in ranks]}, folder / "expected.pt")


def _train(folder):
    job, url = Job(seed=0), folder / "checkpoints"
    tables, states = {"checkpoints": {}, "published": {}}, {}

    def save(checkpointer, step):
        if step:
            job.train(step)
        number = checkpointer.save(step, extra=EXTRA).result().number
        tables["checkpoints"][number], states[number] = job.tables(), job.state()

    with job.attach(url, chunk_bytes=1 << 15) as checkpointer:
        for step in range(3):
            save(checkpointer, step)
        if not torch.distributed.get_rank():
            DeltaStore(url).compact(version=2)
            DeltaStore(url).prune(keep_last=2)
    del tables["checkpoints"][1], states[1]
    for codec, version, step in (("lz4", 2, 12), ("none", 4, 13)):  # A rollback, and its delta.
        with job.attach(url, codec=codec, chunk_bytes=1 << 13) as checkpointer:
            checkpointer.restore(version)
            save(checkpointer, step)
    with job.attach(url, start_over=True) as checkpointer:
        save(checkpointer, 1)
    for bits in (8, 4):
        with Publisher(job.sparse, folder / "published", precision=f"int{bits}") as publisher:
            for step in (bits, bits + 1):
                job.train(step)
                number = publisher.publish(step).result().number
                tables["published"][number] = _as_published(job.tables(), bits)
    return tables, states


def _as_published(tables, bits):
    def through_fbgemm(weight):
        codes = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(weight.contiguous(), bits)
        return torch.ops.fbgemm.FusedNBitRowwiseQuantizedSBHalfToFloat(codes, bits)

    found = {}
    for name, table in tables.items():
        if name.startswith("sparse."):
            shards = table["weight"].chunk(2 if name.endswith("columns") else 1, dim=1)
            kept = {key: table[key] for key in table.keys() & {"identities"}}
            weight = torch.cat([through_fbgemm(shard) for shard in shards], dim=1)
            found[name.removeprefix("sparse.")] = {"weight": weight, **kept}
    return found


def _commit(url):
    random, store = np.random.default_rng(0), DeltaStore(url, chunk_bytes=64)
    kinds = {"every dtype": DTYPES, **{name: ["float32"] for name in ODD_NAMES}}
    live, expected = {name: {} for name in kinds}, {}
    commits = [([-(1 << 63), -1, 0, 1, 2, (1 << 63) - 1], []), ([1, 7], [0, 2]), ([0], [-1])]
    for number, (ids, deleted) in enumerate(commits, 1):
        changes = {}
        for table in list(kinds)[: 5 if number == 1 else 2]:
            values = [(random.random((len(ids), 1, 2)) * 9).astype(kind) for kind in kinds[table]]
            columns = {array.dtype.name: array for array in values}
            changes[table] = Rows(ids, columns, deleted)
            live[table] |= {k: {n: a[at] for n, a in columns.items()} for at, k in enumerate(ids)}
            live[table] = {key: row for key, row in live[table].items() if key not in deleted}
        store.commit(changes, step=number)
        expected[number] = {table: _stacked(rows) for table, rows in live.items()}
    store.compact(version=2)
    return expected


def _stacked(rows):
    ids, table = sorted(rows), {}
    for name in rows[ids[0]]:
        values = np.stack([rows[key][name] for key in ids])
        table[name] = torch.from_numpy(values.view(np.uint8)).view(getattr(torch, name)).clone()
    return {"ids": torch.tensor(ids), **table}


def _track(url):
    store = TrackerStore(url, UpdateMode.LAST)
    for batch, ids in enumerate([[5, 1], [1, 9]]):
        store.append(batch, "t", torch.tensor(ids), torch.full((2, 1), float(batch)))
        store.flush()


def _save_after_upgrade(url):
    """A delta of the newest format, on a chain of format 1."""
    job = Job(seed=1)
    with job.attach(url) as checkpointer:
        checkpointer.restore()
        job.train(2)
        checkpointer.save(2, tag="mixed")
    return job.tables(), job.state()


def _write_life(folder):
    from tests.promises.golden_stores import _save_after_upgrade  # The ranks have no __main__.

    with contextlib.chdir(folder):
        life = golden_life.write(Path(), lambda url: on_ranks(2, _save_after_upgrade, folder / url))
        torch.save(golden_edits.write(Path()), "edits.pt")
    torch.save(life, folder / "life.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        _write_life(Path(scratch))
        with tarfile.open(sys.argv[1], "x:xz") as archive:
            for path in sorted(path for path in Path(scratch).rglob("*") if path.is_file()):
                entry = tarfile.TarInfo(str(path.relative_to(scratch)))  # With no owner or time.
                entry.size = path.stat().st_size
                archive.addfile(entry, io.BytesIO(path.read_bytes()))
