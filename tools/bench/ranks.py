"""Plays many ranks in one process, through the real writer and reader, with small tables."""

import pickle
import statistics
import time
from pathlib import Path

import numpy as np

from bench.measuring import Report, discard, duration, repeats, size
from deltastore.storage import Encoding, Folder
from deltastore.store.format import Column, Encoded, Record, Table
from deltastore.store.read import History, Snapshot
from deltastore.store.write import Committer, Draft, Transaction

TABLES, ROWS, DIM = 26, 1000, 16
"""Each table has that many rows on every rank."""


def many_ranks(report: Report, folder: Path, scale: float) -> None:
    report.table(
        f"A delta of {TABLES} tables, each split over all ranks",
        *("Ranks", "Objects", "Root manifest", "Sent to rank 0", "Rank 0's commit"),
        "Indexes that one rank reads",
    )
    for ranks in (8, 64, 512) if scale > 0.01 else (2, 4):
        url = folder / "store"
        store = Folder(url)
        committer = Committer(store, "checkpoints")
        _save(store, committer, ranks, full=True)
        deltas = [_save(store, committer, ranks, full=False) for _ in repeats(3)]
        (record, sent, _), seconds = deltas[-1], statistics.median(each[2] for each in deltas)
        snapshot, last = Snapshot.open(History.open(store), record), ranks - 1
        for table in snapshot.tables:
            found = snapshot.read(table, range(last * ROWS, ranks * ROWS)).columns["weight"]
            assert found.sum() == found.size * last + 15 * DIM
        snapshot.dense(last, prefetch="")
        layer = snapshot.layers[-1]
        read = sum(ref.size for ref in layer.manifest.indexes if ref.rank in layer.fetched_indexes)
        report.row(
            *(str(ranks), f"{record.layer.objects + 1:,}", size(record.layer.manifest_bytes)),
            *(size(sent), duration(seconds), size(read)),
        )
        discard(url)


def _save(
    store: Folder, committer: Committer, ranks: int, *, full: bool
) -> tuple[Record, int, float]:
    """Also returns the bytes that the ranks send to rank 0, and its time from then on."""
    schema = Table(
        ranks * ROWS, {"momentum1": Column("float32", ()), "weight": Column("float32", (DIM,))}
    )
    tables = {f"sparse_arch.embedding_bags.table_{at}": schema for at in range(TABLES)}
    path, whole = committer.next_layer_path(), frozenset(tables if full else ())
    draft = Draft(path, committer.format, Encoding(), tables, whole, full, ranks)
    messages = []
    for rank in range(ranks):
        ids = rank * ROWS + (np.arange(ROWS) if full else np.arange(15) * 61)
        value = rank if full else rank + 1
        columns = {
            n: np.full((len(ids), *c.shape), value, np.float32) for n, c in schema.columns.items()
        }
        with Transaction(store, draft, rank) as transaction:
            for table in tables:
                plan = draft.plan_part(table, len(ids), group=f"{rank * ROWS}_0")
                transaction.writer.append(plan, ids, columns)
            transaction.writer.add_dense(rank, {"random": Encoded(rank, [])})
            messages.append(pickle.dumps(transaction.writer.finish()))
    started = time.perf_counter()
    with Transaction(store, draft, 0) as transaction:
        shares = list(map(pickle.loads, messages))
        record = transaction.commit(committer, step=0, extra=None, shares=shares)
    return record, sum(map(len, messages)), time.perf_counter() - started
