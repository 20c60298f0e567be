"""Tells from a few training steps what a delta would hold, and why."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from deltastore.devices import Values
from deltastore.model import LiveModel, capture_training_state
from deltastore.ranks import TIMEOUT, Ranks
from deltastore.saving import TrackedModel
from deltastore.store.format import WEIGHT
from deltastore.tables import Shard
from deltastore.trackers import Scan

_MUCH = 0.25  # Of a table's rows.
_L2_TERM = (
    "the loss has an L2 or L1 term on the whole table, which gives every row a gradient. Turn it "
    "off, as with DeepCTR's l2_reg_embedding=0 and l2_reg_linear=0, or apply it to the rows of the "
    "batch only"
)
_WHOLE_TABLE = (
    "the whole table enters the loss, as in a softmax over all items, which gives every row a "
    "gradient. Sample the negatives"
)
_LOOKED_UP = (
    "these steps look up that many of its rows. Save more often, or leave it if it is small"
)
_WRITTEN = "something writes to rows that have no gradient, such as a renormalisation or an average"


@dataclass(frozen=True)
class TableEstimate:
    """`changed` of its `rows` moved in those steps. Bytes are before compression."""

    rows: int
    changed: int
    delta_bytes: int
    full_bytes: int
    causes: tuple[str, ...]


@dataclass
class Estimate:
    """It is filled in when the `with` block ends, and prints as a table."""

    tables: dict[str, TableEstimate] = field(default_factory=dict)
    dense_bytes: int = 0

    @property
    def gain(self) -> float:
        """A full save's bytes, divided by a delta's."""
        full = self.dense_bytes + sum(table.full_bytes for table in self.tables.values())
        delta = self.dense_bytes + sum(table.delta_bytes for table in self.tables.values())
        return full / delta if delta else 1.0

    def __str__(self) -> str:
        width = max(map(len, ["Dense state", *self.tables]))

        def line(name: str, share: str, delta: str, full: str) -> str:
            return f"{name:<{width}}  {share:>12}  {delta:>12}  {full:>12}"

        lines, by_cause = [line("Table", "Rows changed", "Delta", "Full")], dict[str, list[str]]()
        for name, table in self.tables.items():
            share = f"{table.changed / max(table.rows, 1):.1%}"
            lines.append(line(name, share, _size(table.delta_bytes), _size(table.full_bytes)))
            for cause in table.causes:
                by_cause.setdefault(cause, []).append(name)
        lines.append(line("Dense state", "", _size(self.dense_bytes), _size(self.dense_bytes)))
        lines.append(f"A full save is {self.gain:.1f} times the size of a delta.")
        lines += [f"{', '.join(names)}: {cause}." for cause, names in by_cause.items()]
        return "\n".join(lines)


@contextlib.contextmanager
def estimate(model: nn.Module, *, optimizer: Any = None) -> Iterator[Estimate]:
    """Put it around as many steps as you would run between two saves. It writes nothing.

    With several ranks, all of them enter it, and all get the same result.
    """
    result, ranks = Estimate(), Ranks(TIMEOUT)
    with contextlib.ExitStack() as stack:
        stack.callback(ranks.close)
        tracked = stack.enter_context(
            contextlib.closing(TrackedModel(model, optimizer, ranks, None, "auto"))
        )
        tracked.refresh()
        stack.callback(lambda: tracked.live.release())
        scan = Scan()
        for shard, tracker in tracked.shards:
            tracker.note_all(scan, _weights(shard))
        scan.run()
        _changed_rows(tracked)  # This empties the logs of those that go by hooks.
        tracked.mark_saved()
        gradients = _watch_gradients(tracked.live, stack)
        yield result
        tracked.refresh()
        result.tables = ranks.agree(lambda: _own_tables(tracked, gradients), _join)
        dense = capture_training_state(tracked.live, {}).values()
        size = sum(array.nbytes for entry in dense for array in entry.arrays)
        result.dense_bytes = max(ranks.agree(lambda: size, list[int]))


class _Gradients:
    """Notes whether rows of a plain table get gradients without having been looked up."""

    def __init__(self, weight: Tensor) -> None:
        self._weight, self.cause = weight, ""
        self._looked_up = torch.zeros(len(weight), dtype=torch.bool, device=weight.device)
        self._reached = torch.zeros_like(self._looked_up)

    @property
    def rows_in_use(self) -> int:
        return int((self._looked_up | self._reached).sum())

    def note_lookup(self, _: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        ids = args[0] if args else kwargs["input"]
        self._looked_up[ids.values() if ids.is_nested else ids] = True

    def note_gradient(self, gradient: Tensor) -> None:
        if gradient.is_sparse:
            self._reached[gradient._indices()[0]] = True
            return
        reached = (gradient != 0).any(1)
        others = reached & ~self._looked_up
        if int(others.sum()) <= _MUCH * len(others):
            self._reached |= reached
        elif not self.cause:
            shrinks = bool((gradient[others] * self._weight.detach()[others] >= 0).all())
            self.cause = _L2_TERM if shrinks else _WHOLE_TABLE


def _watch_gradients(live: LiveModel, stack: contextlib.ExitStack) -> dict[str, _Gradients]:
    found: dict[str, _Gradients] = {}
    for site, _ in live.tree.sites:
        module = site.module
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            weight, table = module.weight, live.table_of.get(id(module.weight))
            if table is None or type(weight) is not nn.Parameter or not weight.requires_grad:
                continue
            if table not in found:
                found[table] = _Gradients(weight)
                stack.enter_context(weight.register_hook(found[table].note_gradient))
            note = found[table].note_lookup
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
    return found


def _weights(shard: Shard) -> dict[str, Values]:
    """An optimizer may make its state at the first step, which would look like a change."""
    return {name: values for name, values in shard.in_memory().items() if name == WEIGHT}


def _changed_rows(tracked: TrackedModel) -> list[int]:
    scan = Scan()
    for shard, tracker in tracked.shards:
        tracker.start(scan, _weights(shard))
    scan.run()
    return [len(tracker.take()[0]) for _, tracker in tracked.shards]


def _own_tables(
    tracked: TrackedModel, gradients: Mapping[str, _Gradients]
) -> list[tuple[str, TableEstimate]]:
    found = []
    for (shard, _), changed in zip(tracked.shards, _changed_rows(tracked), strict=True):
        region, rows, seen = shard.region, len(shard.existing()), gradients.get(shard.region.table)
        setting = shard.why_all_rows_move() if changed else None
        causes = [cause for cause in (seen and seen.cause, setting) if cause]
        if changed > _MUCH * rows and not causes:
            causes = [_WRITTEN if seen and changed > 2 * seen.rows_in_use else _LOOKED_UP]
        size = sum(column.row_bytes for column in shard.columns().values())
        # Under momentum, the rows that move grow in number until all that were ever used do.
        delta = rows * size if setting else min(changed * (size + 8), rows * size)
        counts = (rows, changed) if region.span[0] == 0 else (0, 0)
        if tracked.writes(shard):
            found.append((region.table, TableEstimate(*counts, delta, rows * size, tuple(causes))))
    return found


def _join(by_rank: list[list[tuple[str, TableEstimate]]]) -> dict[str, TableEstimate]:
    tables: dict[str, TableEstimate] = {}
    for name, new in (pair for pairs in by_rank for pair in pairs):
        old = tables.get(name, TableEstimate(0, 0, 0, 0, ()))
        tables[name] = TableEstimate(
            old.rows + new.rows,
            old.changed + new.changed,
            old.delta_bytes + new.delta_bytes,
            old.full_bytes + new.full_bytes,
            tuple(dict.fromkeys(old.causes + new.causes)),
        )
    return tables


def _size(count: int) -> str:
    return f"{count / 1e6:,.2f} MB"
