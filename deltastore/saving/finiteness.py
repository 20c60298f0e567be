"""Finds the NaNs and infinities in what a save writes, and tells a turn from a constant mask.

A save sees only what has changed, and that is nearly always finite. Where it is not, the baseline
is read once, to learn how many such values were there before.
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from deltastore.errors import DeltaStoreError, InvalidInputError, NoStoreError, NotFoundError
from deltastore.storage import Array, Ids, is_float, numpy_dtype
from deltastore.store import Selection, as_ids, common_ids
from deltastore.store.format import MODEL, OPTIMIZER, OUTSIDE, Column, Encoded, Patched
from deltastore.store.read import Snapshot
from deltastore.tables import Region

_NOT_SAVED = "No version was saved. Call restore() to go back to the last one."
_NOT_PUBLISHED = "Nothing was published, and followers keep the last version."
_EXPONENTS = {
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float32": 0x7F80 << 16,
    "float64": 0x7FF << 52,
}
Refuses = Literal["nothing", "turns", "all"]
"""Which values fail a save. A constant mask is no turn."""
_BYTES_AT_ONCE = 16 << 20
_NONE: Ids = np.empty(0, np.int64)


def is_finite(values: Array) -> bool:
    """As integers, such values are the highest. That is several times as fast as `isfinite`."""
    exponent, size = _EXPONENTS.get(values.dtype.name), values.itemsize
    if exponent is None or not values.size:
        can_be_infinite = is_float(values.dtype.name) or values.dtype.kind == "c"
        return not can_be_infinite or bool(np.isfinite(values).all())
    negative = 1 << (8 * size - 1)
    return (
        int(values.view(f"i{size}").max()) < exponent
        and int(values.view(f"u{size}").max()) < exponent | negative
    )


def check_narrowing(
    table: str, ids: Selection, exact: Array, narrow: Array, column: Column
) -> None:
    """Refuses rows that a lower precision would ruin. A quantized row's scale and bias tell."""
    floats = np.ascontiguousarray(narrow[:, -4:]).view(np.float16) if column.bits else narrow
    if not is_finite(floats):
        ruined = ~np.isfinite(floats) if column.bits else np.isfinite(exact) & ~np.isfinite(floats)
        if ruined.any():
            raise InvalidInputError(
                f"Table {table!r} would be NaN or infinite as {column}, at ids such as "
                f"{as_ids(ids)[ruined.any(1)][:5].tolist()}. float16 ends at 65,504. "
                f"{_NOT_PUBLISHED}"
            )


def _counts(columns: Sequence[Array], rows: int) -> Ids:
    """For each row, its infinities plus twice its NaNs. So an infinity that turns NaN shows."""
    counts = np.zeros(rows, np.int64)
    for values in columns:
        if not is_finite(values):
            flat = values.reshape(rows, -1)
            counts += (~np.isfinite(flat)).sum(1) + np.isnan(flat).sum(1)
    return counts


def _infinities_and_nans(arrays: Sequence[Array]) -> Ids:
    bad = [array for array in arrays if not is_finite(array)]
    return np.array([sum(test(array).sum() for array in bad) for test in (np.isinf, np.isnan)])


@dataclass
class _Known:
    """Of a shard: its rows that are not finite, with their `counts`. So many are `harmless`."""

    ids: Ids
    counts: Ids
    harmless: int

    def forget(self, ids: Selection) -> None:
        if len(self.ids) and len(ids):
            gone = common_ids(self.ids, ids)[0]
            self.ids, self.counts = np.delete(self.ids, gone), np.delete(self.counts, gone)


class Finiteness:
    """What one rank knows, from one restore to the next. A save calls the methods in this order."""

    def __init__(self, open_baseline: Callable[[], Snapshot], refuses: Refuses) -> None:
        self._open_baseline, self._refuses = open_baseline, refuses
        self._shards: dict[Region, _Known] = {}
        self._dense: dict[str, Ids] = {}  # How many infinities and NaNs are harmless.
        self._found: dict[Region, list[tuple[Ids, Ids, int]]] = {}
        self._written: dict[Region, list[Selection]] = {}
        self._lock = threading.Lock()

    def start(self) -> None:
        self._found, self._written = {}, {}

    def note_rows(self, region: Region, ids: Selection, columns: Mapping[str, Array]) -> None:
        """Runs on the threads that encode. `ids`, written or deleted, are the whole table's."""
        bad = {name: values for name, values in columns.items() if not is_finite(values)}
        counts = _counts(list(bad.values()), len(ids)) if bad else _NONE
        at = np.flatnonzero(counts)
        if bad and self._refuses == "all":
            raise InvalidInputError(
                f"Table {region.table!r} has a NaN or an infinity in column {next(iter(bad))!r}, "
                f"at ids such as {as_ids(ids)[at[:5]].tolist()}. {_NOT_SAVED}"
            )
        with self._lock:
            self._written.setdefault(region, []).append(ids)
            if bad:
                infinite = sum(int(np.isinf(values).sum()) for values in bad.values())
                self._found.setdefault(region, []).append((as_ids(ids)[at], counts[at], infinite))

    def turned_tables(self, regions: Collection[Region], before: Collection[str]) -> set[str]:
        """`regions` are those that this rank writes, and `before` is what the baseline names."""
        turned = set()
        for region in regions:
            found = self._found.get(region, [])
            if region not in self._shards and (found or region.table in before):
                infinite = sum(count for _, _, count in found)
                self._shards[region] = self._read(region, infinite, region.table in before)
            known = self._shards.get(region)
            if known is not None:
                for ids in self._written.get(region, ()):
                    known.forget(ids)
                ids = np.concatenate([known.ids, *(ids for ids, _, _ in found)])
                counts = np.concatenate([known.counts, *(counts for _, counts, _ in found)])
                order = np.argsort(ids, kind="stable")
                known.ids, known.counts = ids[order], counts[order]
                known.harmless = min(known.harmless, int(counts.sum()))
                if counts.sum() > known.harmless:
                    turned.add(region.table)
                    if self._refuses == "turns":
                        examples = found[0][0] if found else known.ids
                        raise InvalidInputError(
                            f"Table {region.table!r} has turned NaN or infinite, at ids such as "
                            f"{examples[:5].tolist()}. {_NOT_PUBLISHED}"
                        )
        self.start()
        return turned

    def turned_dense(
        self,
        entries: Mapping[str, Encoded | Patched],
        parameters: Collection[str],
        before: Collection[str],
        rank: int,
    ) -> set[str]:
        """Buffers are left out: masks and observers hold infinities on purpose."""
        turned = set()
        for key, entry in entries.items():
            is_parameter = key.startswith(MODEL) and key.removeprefix(MODEL) in parameters
            if not is_parameter and not key.startswith((OPTIMIZER.rstrip("/"), OUTSIDE)):
                continue
            arrays = [array for array in _new_values(entry) if not is_finite(array)]
            if arrays and self._refuses == "all":
                raise InvalidInputError(f"{key!r} has a NaN or an infinity. {_NOT_SAVED}")
            if not arrays and key not in before:
                continue
            found = _infinities_and_nans(arrays)
            if arrays and key not in self._dense:
                is_new = key not in before
                self._dense[key] = (
                    self._read_dense(key, rank, found * (1, 0)) if is_new else 0 * found
                )
            grew = bool(arrays) and (found > self._dense[key]).any()
            if grew or (key in before and isinstance(entry, Patched)):  # A patch shows only some.
                turned.add(key)
                if self._refuses == "turns":
                    raise InvalidInputError(f"{key!r} has turned NaN or infinite. {_NOT_PUBLISHED}")
        return turned

    def _read(self, region: Region, infinite: int, has_turned: bool) -> _Known:
        """In a table that is new, the `infinite` values that it starts with are harmless."""
        found = [(_NONE, _NONE)]
        try:
            baseline, table = self._open_baseline(), region.table
            size = max(1, _BYTES_AT_ONCE // baseline.schema(table).row_bytes)
            for ids in baseline.batches(table, size, region.ids):
                counts = _counts(list(baseline.read(table, ids).columns.values()), len(ids))
                found.append((as_ids(ids)[counts > 0], counts[counts > 0]))
        except (NotFoundError, NoStoreError):
            return _Known(_NONE, _NONE, infinite)
        except DeltaStoreError:
            pass  # Then any may be a turn.
        ids, counts = (np.concatenate(each) for each in zip(*found, strict=True))
        return _Known(ids, counts, 0 if has_turned else int(counts.sum()))

    def _read_dense(self, key: str, rank: int, infinite: Ids) -> Ids:
        def read(baseline: Snapshot) -> Ids:
            dense = baseline.dense(rank)
            if key not in dense:
                return infinite
            return _infinities_and_nans(dense.pack_of(key).entry_arrays(key))

        try:
            baseline = self._open_baseline()
            return baseline.retrying(partial(read, baseline))
        except DeltaStoreError as error:
            return infinite if isinstance(error, NotFoundError | NoStoreError) else 0 * infinite


def _new_values(entry: Encoded | Patched) -> Sequence[Array]:
    if isinstance(entry, Encoded):
        return entry.arrays
    return [p.blocks.view(numpy_dtype(entry.types[at][0])) for at, p in entry.patches.items()]
