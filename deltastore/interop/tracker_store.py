"""A durable store for TorchRec's own trackers."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.model_tracker import delta_store as stock
from torchrec.distributed.model_tracker.types import IndexedLookup, UniqueRows, UpdateMode

from deltastore.errors import InvalidInputError, MismatchError
from deltastore.interop.lookup_log import Entry, LookupLog
from deltastore.storage import Folder, Url
from deltastore.store import Version, to_integer, to_number
from deltastore.store.format import LOG_FIELDS

_RAW = {"raw_ids", "runtime_meta"}


@dataclass
class Lookup(IndexedLookup):  # type: ignore[misc]
    """Has the fields of both `IndexedLookup` and `RawIndexedLookup`."""

    batch_idx: int
    ids: Tensor
    states: Tensor | None = None
    compact: bool = False
    raw_ids: Tensor | None = None
    runtime_meta: Tensor | None = None


class _BadRangeError(InvalidInputError, AssertionError):
    """TorchRec's store asserts this."""


class TrackerStore(stock.DeltaStore):  # type: ignore[misc]
    """Behaves as TorchRec's in-memory stores do, but spills past `memory_bytes`.

    A store that exists is opened with what it held at its last `flush`, or at a later spill.
    `updateMode` is TorchRec's name for `update_mode`.
    """

    def __init__(
        self,
        url: Url,
        update_mode: UpdateMode = UpdateMode.NONE,
        *,
        memory_bytes: int = 256 << 20,
        storage_options: Mapping[str, Any] | None = None,
        updateMode: UpdateMode | None = None,
    ) -> None:
        if not isinstance(update_mode, UpdateMode):
            raise InvalidInputError(f"update_mode must be an UpdateMode, not {update_mode!r}.")
        if not isinstance(updateMode, UpdateMode | None):
            raise InvalidInputError(f"updateMode must be an UpdateMode, not {updateMode!r}.")
        if updateMode and update_mode not in (UpdateMode.NONE, updateMode):
            raise InvalidInputError("Give update_mode or updateMode, not both.")
        update_mode = updateMode or update_mode
        self.updateMode = update_mode
        to_number(memory_bytes, "memory_bytes")
        self._budget = memory_bytes
        self._log = LookupLog(Folder(url, storage_options))
        self._tracker: Any = None
        mode = self._log.extra.get("update_mode", update_mode.name)
        if mode != update_mode.name:
            raise MismatchError(
                f"The store was written with update mode {mode}, not {update_mode.name}. "
                "Use the same tracking mode, or another URL."
            )

    @classmethod
    def attach(cls, tracker: Any, url: Url, **options: Any) -> "TrackerStore":
        """Takes over the store of a `ModelDeltaTracker` or a `RawIdTracker`, content included.

        `tracker` may also be a `DistributedModelParallel` that has one. With several ranks, each
        keeps its own store in `<url>/rank-<rank>`. After a restart the tracker's consumers go on
        from where they were.
        """
        trackers = list(getattr(tracker, "model_trackers", {"": tracker}).values())
        own = getattr(trackers[0], "store", None) if len(trackers) == 1 else None
        if isinstance(own, TrackerStore) or not hasattr(own, "per_fqn_lookups"):
            raise InvalidInputError(
                "tracker must be a ModelDeltaTracker or a RawIdTracker that has its own store, "
                f"or a model with exactly one. This {type(tracker).__name__} is neither."
            )
        (tracker,) = trackers
        if dist.is_initialized() and dist.get_world_size() > 1:
            Folder(url)  # Refuses what is no URL, before it is turned into text.
            url = f"{str(url).rstrip('/')}/rank-{dist.get_rank()}"
        store = cls(url, tracker.store.updateMode, **options)
        store._log.device = next(iter(tracker._model.parameters()), torch.empty(0)).device
        skipped = store._log.extra.get("batch", -1) + 1
        tracker.curr_batch_idx += skipped
        for consumer, position in store._log.extra.get("consumers", {}).items():
            if consumer in tracker.per_consumer_batch_idx:
                tracker.per_consumer_batch_idx[consumer] = position
        store._tracker = tracker
        for fqn, lookups in tracker.store.per_fqn_lookups.items():
            for lookup in lookups:
                fields = {name: getattr(lookup, name, None) for name in LOG_FIELDS}
                store.append(lookup.batch_idx + skipped, fqn, **fields)  # type: ignore[arg-type]
        tracker.store = store
        return store

    @property
    def per_fqn_lookups(self) -> dict[str, list[IndexedLookup]]:
        """Every lookup, read into memory. Changing the result does not change the store."""
        found: dict[str, list[IndexedLookup]] = {}
        for fqn, entries in self._log.entries.items():
            found[fqn] = [
                each if entry.names & _RAW else IndexedLookup(each.batch_idx, each.ids, each.states)
                for entry, each in zip(entries, self._lookups(fqn, entries), strict=True)
            ]
        return found

    def append(
        self,
        batch_idx: int,
        fqn: str,
        ids: Tensor,
        states: Tensor | None = None,
        raw_ids: Tensor | None = None,
        runtime_meta: Tensor | None = None,
    ) -> None:
        fields = dict(zip(LOG_FIELDS, (ids, states, raw_ids, runtime_meta), strict=True))
        tensors = {name: t for name, t in fields.items() if t is not None or name == "ids"}
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor):
                raise InvalidInputError(f"{name} must be a tensor, not a {type(tensor).__name__}.")
        if not isinstance(fqn, str):
            raise InvalidInputError(f"fqn must be a table's name, not {fqn!r}.")
        self._log.append(fqn, to_integer(batch_idx, "batch_idx"), cast(dict[str, Tensor], tensors))
        self._spill()

    def delete(self, up_to_idx: int | None = None) -> None:
        if up_to_idx is not None:
            to_number(up_to_idx, "up_to_idx")
        for fqn, entries in self._log.entries.items():
            self._log.remove(fqn, [e for e in entries if up_to_idx is None or e.batch < up_to_idx])
        if up_to_idx is None:
            self._log.entries.clear()

    def compact(self, start_idx: int, end_idx: int) -> None:
        """Of raw ids and their runtime metadata, each id keeps the last."""
        if to_integer(start_idx, "start_idx") >= to_number(end_idx, "end_idx"):
            raise _BadRangeError(f"start_idx {start_idx} must be below end_idx {end_idx}.")
        for fqn, entries in self._log.entries.items():
            self._merge(fqn, _between(entries, start_idx, end_idx), start_idx)
        self._spill()

    def get_unique(self, from_idx: int = 0) -> dict[str, UniqueRows]:
        """Leaves out a table with no lookup since `from_idx`, where TorchRec's store raises."""
        to_number(from_idx, "from_idx")
        recent = {
            fqn: [entry for entry in entries if entry.batch >= from_idx]
            for fqn, entries in self._log.entries.items()
        }
        merged = {fqn: self._unique(fqn, entries) for fqn, entries in recent.items() if entries}
        return {fqn: UniqueRows(each["ids"], each.get("states")) for fqn, each in merged.items()}

    def get_indexed_lookups(self, start_idx: int, end_idx: int) -> dict[str, list[Lookup]]:
        to_number(start_idx, "start_idx")
        to_number(end_idx, "end_idx")
        return {
            fqn: self._lookups(fqn, _between(entries, start_idx, end_idx))
            for fqn, entries in self._log.entries.items()
        }

    def flush(self) -> Version:
        """Makes the present content durable, as a new version."""
        self._merge_read_raw_ids()
        batches = [entry.batch for entries in self._log.entries.values() for entry in entries]
        extra: dict[str, Any] = {"update_mode": self.updateMode.name}
        extra["batch"] = max([*batches, getattr(self._tracker, "curr_batch_idx", 0)])
        extra["consumers"] = dict(getattr(self._tracker, "per_consumer_batch_idx", {}))
        return self._log.commit(extra["batch"], extra)

    def _spill(self) -> None:
        if self._log.bytes_in_memory > self._budget:
            self.flush()

    def _lookups(self, fqn: str, entries: Sequence[Entry]) -> list[Lookup]:
        loaded = zip(entries, self._log.load(fqn, entries), strict=True)
        return [Lookup(entry.batch, **fields) for entry, fields in loaded]  # type: ignore[arg-type]

    def _merge_read_raw_ids(self) -> None:
        """A `RawIdTracker` never compacts. Its consumers need each lookup whole until read."""
        read = min(getattr(self._tracker, "per_consumer_batch_idx", {}).values(), default=-math.inf)
        for fqn, entries in self._log.entries.items():
            run = [entry for entry in entries if entry.batch < read]
            if run and run[0].names & _RAW:
                self._merge(fqn, run, run[0].batch)

    def _merge(self, fqn: str, run: list[Entry], batch: int) -> None:
        """Lookups stay apart if only some of them have raw ids, or runtime metadata."""
        if len(run) > 1 and len({frozenset(entry.names & _RAW) for entry in run}) == 1:
            self._log.replace(fqn, run, batch, self._unique(fqn, run, run[0].names & _RAW))

    def _unique(
        self, fqn: str, entries: Sequence[Entry], raw: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """Folds a few lookups at a time into the result, so that all never meet in memory."""
        modes = dict.fromkeys(raw, UpdateMode.LAST)
        if self.updateMode != UpdateMode.NONE:
            modes["states"] = self.updateMode
        merged: dict[str, Tensor] = {}
        for group in self._groups(entries):
            lookups = [*filter(None, [merged]), *self._log.load(fqn, group)]
            ids = [fields["ids"] for fields in lookups]
            merged = {} if modes else {"ids": torch.cat(ids).unique()}
            for name, mode in modes.items():
                values = [fields.get(name) for fields in lookups]
                if any(some is None for some in values):
                    raise InvalidInputError(f"Update mode {mode.name} needs states for {fqn}.")
                rows = stock._compute_unique_rows(ids, values, mode)
                merged |= {"ids": rows.ids, name: rows.states}
        return merged

    def _groups(self, entries: Sequence[Entry]) -> Iterator[list[Entry]]:
        ends = itertools.accumulate(entry.bytes for entry in entries)
        pairs = zip(entries, ends, strict=True)
        for _, group in itertools.groupby(pairs, lambda pair: pair[1] // max(1, self._budget)):
            yield [entry for entry, _ in group]


def _between(entries: list[Entry], start: int, end: int) -> list[Entry]:
    batches = [entry.batch for entry in entries]
    return entries[bisect_left(batches, start) : bisect_left(batches, end)]
