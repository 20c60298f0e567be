"""What can change about a version after it is saved: its tags, and whether it is abandoned."""

import dataclasses
import logging
from collections.abc import Sequence

from deltastore.errors import DamagedStoreError
from deltastore.store.format import Record
from deltastore.store.read.history import History
from deltastore.store.version import Version

log = logging.getLogger("deltastore")


def not_abandoned(history: History, records: Sequence[Record]) -> set[int]:
    """The numbers of those that lead up to the last. Only a full version starts a new branch."""
    known = {record.number: record for record in records}
    found, oldest, last = set[int](), min(known), records[-1].number
    while last >= oldest:
        base = (known.get(last) or history.record(last)).base
        found.update(range(max(base, oldest), last + 1))
        if base <= oldest:
            break
        restored_from = (known.get(base) or history.record(base)).restored_from
        last = base - 1 if restored_from is None else restored_from
    return found & known.keys()


def describe(history: History, records: Sequence[Record]) -> list[Version]:
    """Damage elsewhere in the store must not keep a sound version from being listed or loaded."""
    if not records:
        return []
    try:
        tags = history.tags() if history.identity.format > 1 else None
        newest = history.newest(records[-1])
        live = not_abandoned(history, [*records, newest or records[-1]])
    except DamagedStoreError as error:
        log.warning("Tags and rollbacks are not shown, because %s", error)
        return [record.version() for record in records]
    return [
        dataclasses.replace(
            record.version(),
            abandoned=record.number not in live,
            tags=tags.of(record.number) if tags else (),
        )
        for record in records
    ]
