"""Exact incremental checkpoints of a model in training."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Self

from torch import nn

from deltastore.errors import DeltaStoreError, InvalidInputError, NoStoreError
from deltastore.loading.resume import Restore, plan_restore
from deltastore.model import training_state as dense_state
from deltastore.saving import auditing
from deltastore.saving.saver import STAGING_BYTES, TIMEOUT, Baseline, Saver
from deltastore.storage.arrays import Encoding
from deltastore.storage.codecs import Codec
from deltastore.storage.folder import Folder, Url
from deltastore.store.format.records import Record
from deltastore.store.read.history import History
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.version import Version
from deltastore.store.write.committer import Committer
from deltastore.training.preemption import Preemption


class Checkpointer:
    """Saves the rows of a model that changed, and restores the whole of it bit for bit.

    Call it from the training thread. With several ranks, every rank makes the same calls, and
    gets the same result or the same error.

    Args:
        optimizer: A torch or TorchRec optimizer, or a list of them. Fused and in-backward
            optimizers are found without it.
        state: Objects with `state_dict` and `load_state_dict`, by name. They are kept per rank.
        keep_last: Compacts in the background, and prunes all but that many versions. Without
            it, nothing is ever deleted.
        start_over: Allows a first save, with no `restore`, into a store that has versions.
        handle_signals: Catches SIGTERM, for `stop_requested`.
        staging_bytes: The most that a save copies. A larger one is written before it returns.
        timeout: Seconds to wait for another rank.
    """

    def __init__(
        self,
        model: nn.Module,
        url: Url,
        *,
        optimizer: Any = None,
        state: Mapping[str, Any] | None = None,
        keep_last: int | None = None,
        start_over: bool = False,
        handle_signals: bool = False,
        staging_bytes: int = STAGING_BYTES,
        timeout: float = TIMEOUT,
        codec: Codec = Encoding.codec,
        chunk_bytes: int = Encoding.chunk_bytes,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._state = dense_state.checked_state(state)
        self._preemption: Preemption | None = None
        self._partly_loaded = self._stopping = False
        self._saver = Saver(
            model,
            optimizer,
            Folder(url, storage_options),
            "checkpoints",
            Encoding(codec, chunk_bytes),
            staging_bytes=staging_bytes,
            timeout=timeout,
            keep_last=keep_last,
            may_append=start_over,
        )
        self._folder, self._ranks, self._model = (
            self._saver.folder,
            self._saver.ranks,
            self._saver.model,
        )
        try:
            self._preemption = Preemption(timeout) if handle_signals else None
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(self, step: int, *, extra: Any = None, full: bool = False) -> Future[Version]:
        """Copies what changed, and writes it in the background. `extra` is JSON.

        The future resolves once the version is durable. If it fails, its rows go into the next
        save, and the next `save`, `wait` or `close` raises the error once instead of saving.
        """
        self._saver.check_open()
        if self._partly_loaded:
            raise DeltaStoreError(
                "The model is partly loaded, because a restore failed midway. "
                "Restore a sound version before saving."
            )
        return self._saver.save(
            step, extra, full, lambda: dense_state.capture(self._model.live, self._state)
        )

    def restore(self, version: int | None = None, *, step: int | None = None) -> Version | None:
        """Loads a version in place, by default the newest. Returns None if there is none yet.

        Restoring an older version is a rollback: saving goes on from there.
        """
        self._saver.check_open()
        self._saver.wait()
        committer = self._saver.committer.successor()
        record = self._ranks.agree(
            lambda: (version, step), lambda wishes: _choose(committer, self._folder, wishes)
        )
        if record is None:
            return None
        self._model.survey()
        plan = Restore([], {})

        def make_plan() -> None:
            nonlocal plan
            snapshot = Snapshot.open(History.open(self._folder), record)
            plan = snapshot.retrying(
                lambda: plan_restore(snapshot, self._model.live, self._state, self._ranks)
            )

        self._ranks.check(make_plan)
        self._partly_loaded = True
        try:
            self._ranks.check(lambda: [action() for action in plan.actions])
        except DeltaStoreError as error:
            error.args = (f"{error} The model is partly loaded: restore a sound version.",)
            raise
        self._model.survey()
        self._ranks.check(self._model.reset)
        self._saver.committer = committer
        self._saver.baseline = Baseline(record, plan.tables)
        self._partly_loaded = False
        return record.version()

    def mark_dirty(self, table: str, ids: Any = None) -> None:
        """Says that rows, by default all, were written in a way that tracking cannot see.

        `ids` are those of the whole table. Each rank notes the ones that it holds.
        """
        self._saver.check_open()
        self._model.mark_dirty(table, ids)

    def audit(self) -> dict[str, int]:
        """Counts, per table, the rows that changed untracked. The next save includes them.

        It reads the whole of the last version, so it costs as much as a restore.
        """
        self._saver.check_open()
        self._saver.wait()
        if self._saver.baseline is None:
            return {}
        self._model.survey()
        return self._ranks.agree(
            lambda: auditing.mark_missed_rows(self._model, self._saver.stored()),
            auditing.count_missed_rows,
        )

    def stop_requested(self) -> bool:
        """True on all ranks at once, after any has had SIGTERM. All call it at the same steps."""
        self._saver.check_open()
        if self._preemption is None:
            raise InvalidInputError("stop_requested() needs Checkpointer(handle_signals=True).")
        self._stopping = self._preemption.requested()
        return self._stopping

    def wait(self) -> None:
        """Returns once the pending save is durable, or raises its error."""
        self._saver.wait()

    def close(self) -> None:
        """Waits for the pending save, and removes the hooks. Closing twice is harmless.

        It waits for a background compaction too, unless a stop was requested.
        """
        try:
            self._saver.close(hurry=self._stopping)
        finally:
            if self._preemption is not None:
                self._preemption.close()


def _choose(
    committer: Committer, folder: Folder, wishes: list[tuple[int | None, int | None]]
) -> Record | None:
    if any(wish != wishes[0] for wish in wishes):
        raise InvalidInputError("The ranks ask to restore different versions. Name the same one.")
    history = committer.sync()
    if wishes[0] == (None, None):
        return committer.parent
    if history is None:
        raise NoStoreError(f"There is no store at {folder}. Check the URL.")
    return history.resolve(*wishes[0])
