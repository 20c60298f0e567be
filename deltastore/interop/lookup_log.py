"""Lists of recorded lookups, the newest in memory and the rest in a store of kind `tracker`.

Per tracked table there is a keyed table `<fqn>/lookups` with a row per lookup, and one such as
`<fqn>/ids` or `<fqn>/states` per field, in which each lookup's values have consecutive keys.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deltastore.devices import to_numpy, to_torch
from deltastore.errors import DeltaStoreError
from deltastore.storage import Array, Encoding, Folder, Ids
from deltastore.store import Rows, Version
from deltastore.store.format import LOG_FIELDS, LOG_INDEX, LOG_VALUE, Column, log_table
from deltastore.store.maintenance import Maintainer, Retention
from deltastore.store.read import History, Snapshot
from deltastore.store.write import Committer, commit_rows

log = logging.getLogger("deltastore")


@dataclass(eq=False)
class Entry:
    """One lookup. Each field is either in `tensors`, or in `places` as (variant, key, count)."""

    serial: int
    batch: int
    bytes: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    places: dict[str, tuple[int, int, int]] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {*self.tensors, *self.places}


class LookupLog:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._committer = folder, Committer(folder, "tracker")
        self._maintainer: Maintainer | None = None
        self._committer.sync()
        self.entries: dict[str, list[Entry]] = {}
        self.bytes_in_memory = 0
        self.device = torch.device("cpu")
        self.extra: dict[str, Any] = {}
        self._removed: list[tuple[str, Entry]] = []
        self._columns: dict[str, Column] = {}
        self._next = 0  # Serials and keys come from one counter, and are never used twice.
        if self._committer.parent is not None:
            self._open(self._snapshot())

    def append(self, fqn: str, batch: int, tensors: Mapping[str, Tensor]) -> None:
        self.device = tensors["ids"].device
        self._next += 1
        self.entries.setdefault(fqn, []).append(self._entry(self._next - 1, batch, tensors))

    def replace(
        self, fqn: str, run: list[Entry], batch: int, tensors: Mapping[str, Tensor]
    ) -> None:
        at = self.entries[fqn].index(run[0])
        self.remove(fqn, run)
        self.entries[fqn].insert(at, self._entry(run[0].serial, batch, tensors))

    def remove(self, fqn: str, entries: Sequence[Entry]) -> None:
        gone = set(entries)
        self.entries[fqn][:] = [entry for entry in self.entries[fqn] if entry not in gone]
        self.bytes_in_memory -= sum(entry.bytes for entry in entries if entry.tensors)
        self._removed += [(fqn, entry) for entry in entries if entry.places]

    def load(self, fqn: str, entries: Sequence[Entry]) -> list[dict[str, Tensor]]:
        loaded = [dict(entry.tensors) for entry in entries]
        wanted: dict[str, list[tuple[int, int, int, str]]] = {}
        for at, entry in enumerate(entries):
            for name, (variant, key, count) in entry.places.items():
                wanted.setdefault(log_table(fqn, name, variant), []).append((key, count, at, name))
        if not wanted:
            return loaded
        snapshot = self._snapshot()
        for table, pieces in wanted.items():
            pieces.sort()
            keys = _keys([(key, count) for key, count, _, _ in pieces])
            values = to_torch(snapshot.read(table, keys).columns[LOG_VALUE]).to(self.device)
            counts = [count for _, count, _, _ in pieces]
            for (_, _, at, name), some in zip(pieces, values.split(counts), strict=True):
                loaded[at][name] = some
        return loaded

    def commit(self, step: int, extra: dict[str, Any]) -> Version:
        written: dict[str, list[tuple[Ids, Array]]] = {}
        deleted: dict[str, list[tuple[int, int]]] = {}
        fresh = [(fqn, e) for fqn, entries in self.entries.items() for e in entries if e.tensors]
        placed = [self._place(fqn, entry, written) for fqn, entry in fresh]
        for fqn, entry in self._removed:
            deleted.setdefault(fqn + LOG_INDEX, []).append((entry.serial, 1))
            for name, (variant, key, count) in entry.places.items():
                deleted.setdefault(log_table(fqn, name, variant), []).append((key, count))
        tables = {
            name: _rows(written.get(name, []), deleted.get(name, [])) for name in written | deleted
        }
        extra = {**extra, "next": self._next, "tables": list(self.entries)}
        record = commit_rows(self._folder, self._committer, Encoding(), tables, step, extra)
        for (_, entry), places in zip(fresh, placed, strict=True):
            entry.tensors, entry.places = {}, places
        self.bytes_in_memory, self._removed, self.extra = 0, [], extra
        try:  # Only the newest version is ever read.
            if self._maintainer is None:
                identity = self._committer.history.identity
                self._maintainer = Maintainer(self._folder, identity, Retention(keep_last=1))
            self._maintainer.make_round()
        except DeltaStoreError as error:
            log.warning("Compacting or pruning failed: %s", error)
        return record.version()

    def _place(
        self, fqn: str, entry: Entry, written: dict[str, list[tuple[Ids, Array]]]
    ) -> dict[str, tuple[int, int, int]]:
        places = {}
        for name, tensor in entry.tensors.items():
            values, variant = to_numpy(tensor), 0
            column = Column(values.dtype.name, values.shape[1:])
            while self._columns.setdefault(log_table(fqn, name, variant), column) != column:
                variant += 1  # A column keeps its dtype and width, so another needs another table.
            places[name] = (variant, self._next, len(values))
            keys = _keys([(self._next, len(values))])
            written.setdefault(log_table(fqn, name, variant), []).append((keys, values))
            self._next += len(values)
        numbers = [n for name in LOG_FIELDS for n in places.get(name, (-1, 0, 0))]
        row = np.array([[entry.batch, entry.bytes, *numbers]], np.int64)
        written.setdefault(fqn + LOG_INDEX, []).append((_keys([(entry.serial, 1)]), row))
        return places

    def _open(self, snapshot: Snapshot) -> None:
        self.extra = snapshot.record.version().extra
        self._next = self.extra["next"]
        self._columns = {name: table.columns[LOG_VALUE] for name, table in snapshot.tables.items()}
        for fqn in self.extra["tables"]:
            self.entries[fqn], index = [], fqn + LOG_INDEX
            if index not in self._columns:
                continue
            rows = snapshot.read(index, snapshot.existing(index))
            for serial, row in zip(
                rows.ids.tolist(), rows.columns[LOG_VALUE].tolist(), strict=True
            ):
                batch, size, *numbers = row  # Three numbers per field, as `_place` wrote them.
                places = {}
                for at, name in enumerate(LOG_FIELDS):
                    variant, key, count = numbers[3 * at : 3 * at + 3]
                    if variant >= 0:
                        places[name] = (variant, key, count)
                self.entries[fqn].append(Entry(serial, batch, size, {}, places))

    def _entry(self, serial: int, batch: int, tensors: Mapping[str, Tensor]) -> Entry:
        size = sum(tensor.nbytes for tensor in tensors.values())
        self.bytes_in_memory += size
        return Entry(serial, batch, size, {name: t.detach() for name, t in tensors.items()})

    def _snapshot(self) -> Snapshot:
        assert self._committer.parent is not None
        return Snapshot.open(History.open(self._folder), self._committer.parent)


def _keys(runs: Sequence[tuple[int, int]]) -> Ids:
    return np.concatenate([np.empty(0, np.int64), *(np.arange(at, at + n) for at, n in runs)])


def _rows(written: Sequence[tuple[Ids, Array]], deleted: Sequence[tuple[int, int]]) -> Rows:
    if not written:
        return Rows([], {}, _keys(deleted))
    keys, values = (np.concatenate(arrays) for arrays in zip(*written, strict=True))
    return Rows(keys, {LOG_VALUE: values}, np.setdiff1d(_keys(deleted), keys))
