"""What a Publisher makes sure of before it adds to a stream that servers are following."""

import contextlib
import logging

from torch import Tensor

from deltastore.errors import ConflictError, DamagedStoreError, NotFoundError
from deltastore.loading import was_loaded
from deltastore.saving import SaveRequest, TrackedModel
from deltastore.store.format import Record
from deltastore.store.maintenance import tag_version, untag_version
from deltastore.store.read import History, Snapshot, dense_tensors, model_shape
from deltastore.store.write import Committer

log = logging.getLogger("deltastore")

_TAG = "last before change "
_MOST_TAGS = 3


class StreamGuard:
    """Runs on the leader, before each publish."""

    def __init__(self, *, start_over: bool) -> None:
        self._may_replace, self._first_step = start_over, list[int]()
        self._shape: dict[str, object] | None = None

    def __call__(self, committer: Committer, request: SaveRequest, model: TrackedModel) -> None:
        parent, live = committer.parent, model.live
        if parent is not None and not self._may_replace and not was_loaded(live):
            self._first_step.append(request.step)
            self._check_goes_on(committer, parent, self._first_step[0])
        self._may_replace = True
        tensors = {key: each for key, each in live.dense.items() if isinstance(each, Tensor)}
        shape = model_shape(
            model.layout.tables, {k: ("", tuple(t.size())) for k, t in tensors.items()}
        )
        if parent is not None and shape != self._shape:
            with contextlib.suppress(DamagedStoreError):  # The first publish needs nothing of it.
                last = Snapshot.open(committer.history, parent)
                stored = model_shape(last.tables, dense_tensors(last))
                changed = [
                    name
                    for name in sorted({*stored, *shape})
                    if stored.get(name) != shape.get(name)
                    and (name in shape or not live.is_elsewhere(name))
                ]
                if changed:
                    _keep_for_old_servers(committer.history, parent, changed)
        self._shape = shape

    def _check_goes_on(self, committer: Committer, parent: Record, step: int) -> None:
        if 2 * step < parent.step and step < parent.step:
            raise ConflictError(
                f"The stream at {committer.folder} is at step {parent.step}. This model began at "
                f"step {step} and was not restored, so it may be untrained. Check the URL of its "
                "checkpoints. To replace what is served, pass start_over=True."
            )


def _keep_for_old_servers(history: History, record: Record, changed: list[str]) -> None:
    log.warning(
        "The model at %s changes in %s. Old servers stay on version %d. If that is a mistake, give "
        "each model its own URL.",
        *(history.folder, changed[:5], record.number),
    )
    if history.identity.format > 1:
        tag_version(history, f"{_TAG}{record.number}", record)
        names = history.tags().names
        own = sorted(
            (name for name in names if name == f"{_TAG}{names[name]}"), key=names.__getitem__
        )
        for name in own[:-_MOST_TAGS]:
            with contextlib.suppress(NotFoundError):
                untag_version(history, name)
