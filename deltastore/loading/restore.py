"""What the ranks agree on before a restore writes anything: the version, and that it fits."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from deltastore.errors import InvalidInputError, NoStoreError
from deltastore.loading.options import LoadOptions, Resume
from deltastore.loading.plan import LoadPlan
from deltastore.loading.planner import plan_load
from deltastore.loading.resume import RESTORE_ADVICE
from deltastore.model import LiveModel, Stateful
from deltastore.ranks import Ranks
from deltastore.storage import Folder
from deltastore.store import Version, VersionName
from deltastore.store.format import (
    BOOKKEEPING,
    FROZEN,
    FUSED_STATE_KEYS,
    RANDOM,
    Identity,
    LayerRef,
    Record,
)
from deltastore.store.read import History, Snapshot, describe, reading_ahead
from deltastore.store.write import Committer

log = logging.getLogger("deltastore")


@dataclass(frozen=True)
class RestoreRequest:
    """The checked arguments of `Checkpointer.restore`.

    `is_own` says that `folder` is the store that it saves to. `state` and `chosen` are as in a
    `Resume`.
    """

    folder: Folder
    is_own: bool
    version: VersionName | None
    step: int | None
    strict: bool
    rename: Mapping[str, str]
    state: Mapping[str, Stateful]
    chosen: Collection[str] | None

    @property
    def summary(self) -> tuple[object, ...]:
        """What must be the same on all ranks."""
        return str(self.folder), self.version, self.step, self.strict, dict(self.rename)


class FoundVersion(NamedTuple):
    """What the leader has looked up, so that no other rank need."""

    identity: Identity
    record: Record
    chain: list[LayerRef]
    version: Version

    @staticmethod
    def of(history: History, record: Record) -> "FoundVersion":
        version = describe(history, [record])[0]
        return FoundVersion(history.identity, record, history.chain(record), version)

    def open(self, folder: Folder) -> Snapshot:
        return Snapshot.open(History(folder, self.identity), self.record, self.chain)


def find_version(
    request: RestoreRequest, committer: Committer, ranks: Ranks
) -> FoundVersion | None:
    """`committer` is one for the request's store. None if the job's own store is still empty."""

    def resolve(summaries: Sequence[object]) -> FoundVersion | None:
        if any(each != request.summary for each in summaries):
            raise InvalidInputError(
                "The ranks ask to restore different versions. Name the same one."
            )
        with reading_ahead(request.folder) as folder:
            history, newest = (
                committer.sync(folder),
                (request.version, request.step) == (None, None),
            )
            if request.is_own and newest and committer.parent is None:
                return None
            if history is None:
                raise NoStoreError(f"There is no store at {request.folder}. Check the URL.")
            record = committer.parent if newest else None
            return FoundVersion.of(
                history, record or history.resolve(request.version, request.step)
            )

    return ranks.agree(lambda: request.summary, resolve)


def plan_restore(
    request: RestoreRequest,
    found: FoundVersion,
    model: LiveModel,
    tables: Collection[str],
    ranks: Ranks,
) -> LoadPlan:
    """`tables` are those of all ranks, and so is the plan's `skipped`."""
    with ranks.all_or_none():
        snapshot = found.open(request.folder)
        if FROZEN not in snapshot.dense():  # Release 0.1 saved it.
            model = model.walked_again(as_first_release=True)
        resume = Resume(request.state, tables, ranks.rank, ranks.size, request.chosen)
        options = _options_to_resume(snapshot, resume, request.rename, strict=request.strict)
        plan = plan_load(snapshot, model, options)
    plan.skipped = ranks.agree(lambda: plan.skipped, _union)
    for name, reason in plan.skipped.items() if ranks.is_leader else ():
        log.warning("Skipped %r: it %s.", name, reason)
    return plan


def _union(skipped: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {name: reason for each in skipped for name, reason in each.items()}


def _options_to_resume(
    snapshot: Snapshot, resume: Resume, rename: Mapping[str, str], *, strict: bool
) -> LoadOptions:
    """An imported version has no training state to resume, so it gives what it has."""
    options = LoadOptions(
        RESTORE_ADVICE, rename=rename, skip_unfit=not strict, skip_unused=not strict
    )
    if RANDOM in snapshot.dense():
        return replace(options, resume=resume)
    stored = {name for table in snapshot.tables.values() for name in table.columns}
    log.warning(
        "Version %d was imported. It restores the model and, where that fits, the row state %s. "
        "Other optimizer state, state= and the random generators start fresh.",
        snapshot.record.number,
        sorted(stored & FUSED_STATE_KEYS.keys()),
    )
    return replace(options, columns=[*BOOKKEEPING, *FUSED_STATE_KEYS])
