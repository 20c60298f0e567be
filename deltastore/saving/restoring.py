"""What the ranks agree on before a restore writes anything: the version, and that it fits."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deltastore.errors import InvalidInputError, NoStoreError
from deltastore.loading import LoadPlan, Resume, options_to_resume, plan_load
from deltastore.model import Stateful
from deltastore.saving.decision import Baseline
from deltastore.saving.dense_changes import SavedEntry, saved_entries
from deltastore.saving.ranks import Ranks
from deltastore.saving.tracked_model import TrackedModel
from deltastore.storage import Folder
from deltastore.store import Version
from deltastore.store.format import RANDOM, Record
from deltastore.store.read import History, Snapshot, describe
from deltastore.store.write import Committer

log = logging.getLogger("deltastore")


@dataclass(frozen=True)
class RestoreRequest:
    """The checked arguments of `Checkpointer.restore`. `whole_state`: `state` leaves none out."""

    folder: Folder
    version: int | str | None
    step: int | None
    strict: bool
    rename: Mapping[str, str]
    state: Mapping[str, Stateful]
    whole_state: bool

    @property
    def summary(self) -> tuple[object, ...]:
        """What must be the same on all ranks."""
        return str(self.folder), self.version, self.step, self.strict, dict(self.rename)


@dataclass(frozen=True)
class Restore:
    """Ready to be applied. `baseline` is what the model will then equal."""

    plan: LoadPlan
    version: Version
    baseline: Baseline


def prepare_restore(
    request: RestoreRequest, committer: Committer, model: TrackedModel, ranks: Ranks, *, own: bool
) -> Restore | None:
    """`committer` is one for the request's store. None if that is the saver's `own`, and empty."""

    def resolve(summaries: Sequence[object]) -> tuple[Record, Version] | None:
        if any(each != request.summary for each in summaries):
            raise InvalidInputError(
                "The ranks ask to restore different versions. Name the same one."
            )
        history, newest = committer.sync(), (request.version, request.step) == (None, None)
        if own and newest and committer.parent is None:
            return None
        if history is None:
            raise NoStoreError(f"There is no store at {request.folder}. Check the URL.")
        record = committer.parent if newest else None
        record = record or history.resolve(request.version, request.step)
        return record, describe(history, [record])[0]

    found = ranks.agree(lambda: request.summary, resolve)
    if found is None:
        return None
    (record, version), plans, dense = found, list[LoadPlan](), dict[str, SavedEntry]()
    model.refresh()

    def plan() -> dict[str, str]:
        snapshot = Snapshot.open(History.open(request.folder), record)
        resume = Resume(
            request.state, model.layout.tables, ranks.rank, ranks.size, request.whole_state
        )
        options = options_to_resume(snapshot, resume, request.rename, strict=request.strict)
        plans.append(plan_load(snapshot, model.to_restore_into(snapshot), options))
        if own and RANDOM in snapshot.dense():  # From the stored bytes, whatever the load does.
            same_ranks = ranks.size == snapshot.ranks
            stored = snapshot.dense(ranks.rank if same_ranks else 0)
            dense.update(saved_entries(stored, record.number, ranks.rank, with_pieces=same_ranks))
        return plans[0].skipped

    skipped = ranks.agree(plan, _union)
    for name, reason in skipped.items() if ranks.is_leader else ():
        log.warning("Skipped %r: it %s.", name, reason)
    snapshot = plans[0].snapshot
    equal = RANDOM in snapshot.dense() and not skipped and not request.rename
    baseline = Baseline(record, snapshot.tables if equal else {}, dense)
    return Restore(plans[0], dataclasses.replace(version, skipped=skipped), baseline)


def _union(skipped: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {name: reason for each in skipped for name, reason in each.items()}
