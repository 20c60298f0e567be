"""Reverts and erases rows inside a running job, on all ranks together."""

import hashlib
from collections.abc import Sequence
from typing import Any

from deltastore.errors import InvalidInputError, MismatchError, NotFoundError
from deltastore.loading import (
    FoundVersion,
    ShardRows,
    erase_updates,
    rows_to_erase,
    rows_to_revert,
    write_into,
)
from deltastore.model import replace_gradients, waiting_gradients
from deltastore.saving.job import SaveContext
from deltastore.storage import Ids
from deltastore.store import as_ids, to_chosen_rows, to_flag, to_version_or_step
from deltastore.store.format import Record
from deltastore.store.maintenance import Erased, check_can_erase, check_chosen, erase_rows
from deltastore.store.read import History


def revert_in_job(context: SaveContext, rows: Any, version: Any, step: Any, raw: Any) -> None:
    ranks, model, folder = context.ranks, context.model, context.committer.folder
    chosen, raw = _checked(context, rows, raw)

    def named() -> tuple[Any, Any]:
        if version is None and step is None:
            raise InvalidInputError("Name the version or the step to take the rows from.")
        return to_version_or_step(version, step)

    def find(names: list[tuple[Any, Any]]) -> FoundVersion:
        history = History.open(folder)
        return FoundVersion.of(history, history.resolve(*names[0]))  # Ranks' clocks differ.

    found = ranks.agree(named, find)
    with ranks.all_or_none():
        old = list(rows_to_revert(found.open(folder), model.live, model.layout.tables, chosen, raw))
    with ranks.all_or_none():
        _write(context, old)


def erase_in_job(
    context: SaveContext, rows: Any, raw: Any, *, is_writer: bool
) -> tuple[Erased, Record | None]:
    """Also returns the store's newest version, if the job `is_writer` of it."""
    ranks, model, committer = context.ranks, context.model, context.committer
    chosen, raw = _checked(context, rows, raw)
    context.maintenance.finish()

    def open_store() -> History | None:
        history = History.find(committer.folder)
        if history is not None:
            check_can_erase(history)
        return history if history and history.newest() else None

    def erase() -> tuple[Erased, Record | None]:
        history = open_store()
        if history is None:
            return Erased(dict.fromkeys(chosen, 0), 0, []), None
        if not is_writer:
            return erase_rows(history, chosen, raw=raw), None
        committer.next_layer_path()  # A save that seemed to fail may have landed.
        return erase_rows(history, chosen, raw=raw, committer=committer), committer.parent

    ranks.on_leader(lambda: bool(open_store()))
    with ranks.all_or_none():
        _write(context, list(rows_to_erase(model.live, chosen, raw)))
        erase_updates(model.live, {} if raw else chosen)
        for table, ids in chosen.items() if raw else ():
            for shard in model.live.shards_by_table.get(table, ()):
                shard.forget_raw_ids(ids)
    result = ranks.on_leader(erase)
    for shard, tracker in model.shards:
        if shard.region.table in chosen:
            tracker.forget_keys(chosen[shard.region.table] - shard.region.rows.start)
    return result


def _checked(context: SaveContext, rows: Any, raw: Any) -> tuple[dict[str, Ids], bool]:
    """Every rank must name the same rows, since each may hold any of them."""
    context.model.refresh()
    tables = context.model.layout.tables
    with context.ranks.all_or_none():
        chosen, raw = to_chosen_rows(rows), to_flag(raw, "raw")
        for table, ids in chosen.items():
            if table not in tables:
                raise NotFoundError(f"The model has no table {table!r}. It has {list(tables)}.")
            check_chosen(tables[table], table, ids, raw=raw)
    digests = {table: hashlib.sha256(ids.tobytes()).digest() for table, ids in chosen.items()}
    context.ranks.agree(lambda: (digests, raw), _check_all_equal)
    return chosen, raw


def _check_all_equal(requests: Sequence[object]) -> None:
    if any(each != requests[0] for each in requests):
        raise MismatchError("The ranks name different rows. Give each of them all of the ids.")


def _write(context: SaveContext, rows: Sequence[ShardRows]) -> None:
    """Hooks would not see it. Nor would a scan, once an erased row has got its old value back."""
    live = context.model.live
    trackers = {shard.region: tracker for shard, tracker in context.model.shards}
    for each in rows:
        if len(each.ids):
            trackers[each.shard.region].mark(as_ids(each.ids))
    waiting = waiting_gradients(live.stepped)  # They would look used once their tables change.
    write_into(live, rows)
    replace_gradients(live.stepped, (), waiting)
