"""Exact incremental checkpoints of a model in training."""

import signal
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self

from torch import nn

from deltastore.errors import InvalidInputError
from deltastore.model import capture_training_state, checked_state
from deltastore.saving import TIMEOUT, Ranks, Saver, SaverOptions
from deltastore.storage import Codec, Encoding, Folder, Url
from deltastore.store import Version, to_flag
from deltastore.training.batches import warn_of_shared_generators
from deltastore.training.preemption import Preemption, to_signals


class Checkpointer:
    """Saves the rows of a model that changed, and restores the whole of it bit for bit.

    Call it between training steps. With several ranks, every rank makes the same calls, and gets
    the same result or the same error. Any call may be interrupted by Ctrl-C.

    Args:
        optimizer: A torch or TorchRec optimizer, or a list of them. Fused and in-backward
            optimizers are found without it.
        state: By name, objects with `state_dict` and `load_state_dict`, random generators and
            dataclasses. They are kept per rank.
        track: "compare" trusts no hook, and compares every table at each save. That is exact
            under any write.
        keep_last: Compacts in the background, and prunes all but that many versions. Without
            it, nothing is ever deleted.
        start_over: Allows a first save, with no `restore`, into a store that has versions.
        handle_signals: The signals to catch for `stop_requested`. True means SIGTERM.
        staging_bytes: The most that a save copies. A larger one is written before it returns.
            By default, the ranks on a host share half of its free memory.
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
        handle_signals: bool | Collection[signal.Signals] = False,
        track: Literal["auto", "compare"] = "auto",
        staging_bytes: int | None = None,
        timeout: float = TIMEOUT,
        codec: Codec = Encoding.codec,
        chunk_bytes: int = Encoding.chunk_bytes,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._preemption: Preemption | None = None
        self._stopping = False
        ranks = Ranks(timeout)
        with ranks.all_or_none():
            self._state = checked_state(state)
            warn_of_shared_generators(state or {})
            signals = to_signals(handle_signals)
            options = SaverOptions(
                Folder(url, storage_options),
                "checkpoints",
                Encoding(codec, chunk_bytes),
                staging_bytes,
                keep_last,
                track,
                may_append=to_flag(start_over, "start_over"),
            )
            self._saver = Saver(model, optimizer, ranks, options)
        ranks.agree(partial(bool, signals), _check_all_handle_signals)
        self._saver.attach()
        try:
            self._preemption = Preemption(signals, timeout) if signals else None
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
        capture = partial(capture_training_state, state=self._state)
        return self._saver.save(step, extra, capture, full=full)

    def restore(self, version: int | None = None, *, step: int | None = None) -> Version | None:
        """Loads a version in place, by default the newest. Returns None if there is none yet.

        Restoring an older version is a rollback: saving goes on from there.
        """
        return self._saver.restore(version, step, self._state)

    def mark_dirty(self, table: str, ids: Any = None) -> None:
        """Says that rows, by default all, were written in a way that tracking cannot see.

        `ids` are those of the whole table. Each rank notes the ones that it holds.
        """
        self._saver.mark_dirty(table, ids)

    def audit(self) -> dict[str, int]:
        """Counts, per table, the rows that changed untracked. The next save includes them.

        It reads the whole of the last version, so it costs as much as a restore.
        """
        return self._saver.audit()

    def stop_requested(self) -> bool:
        """True on all ranks at once, after any has had a signal. All call it at the same steps."""
        self._saver.check("stop_requested")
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
            self._saver.close(cancel_compaction=self._stopping)
        finally:
            if self._preemption is not None:
                self._preemption.close()


def _check_all_handle_signals(handles: list[bool]) -> None:
    if any(handles) and not all(handles):
        raise InvalidInputError("Only some ranks pass handle_signals=. Pass it on all or on none.")
