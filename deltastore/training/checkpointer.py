"""Exact incremental checkpoints of a model in training."""

import dataclasses
import signal
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any, Literal, Self

import torch.distributed as dist
from torch import nn

from deltastore.errors import InvalidInputError
from deltastore.loading import RestoreRequest, find_version, log_loaded, plan_restore, to_rename
from deltastore.model import capture_training_state, checked_state
from deltastore.ranks import TIMEOUT, Ranks
from deltastore.saving import Saver, SaveRequest, SaverOptions, Track
from deltastore.storage import Codec, Encoding, Folder, Url
from deltastore.store import (
    DeltaStore,
    Version,
    VersionName,
    folder_of,
    to_flag,
    to_names,
    to_version_or_step,
)
from deltastore.store.maintenance import Erased, Retention
from deltastore.store.read import moving_on
from deltastore.store.write import Committer
from deltastore.training.batches import warn_of_shared_generators
from deltastore.training.forgotten import OptimizerWatch
from deltastore.training.triggers import Preemption, Timer, to_signals


class Checkpointer:
    """Saves the rows of a model that changed, and restores the whole of it bit for bit.

    Call it between training steps. With several ranks, every rank makes the same calls, and gets
    the same result or the same error. Any call may be interrupted by Ctrl-C.

    Args:
        optimizer: A torch or TorchRec optimizer, or a list of them. Fused and in-backward
            optimizers are found without it. To save only the weights, pass [].
        state: By name, objects with `state_dict` and `load_state_dict`, random generators and
            dataclasses. They are kept per rank.
        track: By default, each save reads all tables that are in memory to find their changed rows.
            "marks" trusts hooks for fused tables instead, and misses writes from outside training.
            "compare" is like the default, but refuses SSD tables, which always need hooks.
        maintain: Merges layers in the background, so that restores stay quick, and looks for
            damage. It drops no version.
        keep_last, keep_every, keep_within: Prunes in the background, as `DeltaStore.prune` does.
            Without any `keep_` option, no version is ever dropped.
        keep_best: Pruning also keeps the best so many versions by `extra[best_by]`: the lowest, or
            with `best_mode="max"` the highest.
        check_finite: A save fails if its rows, parameters or optimizer state hold a NaN or an
            infinity. No version appears.
        process_group: Only its ranks take part. The default is all.
        start_over: Allows a first save, with no `restore`, into a store that has versions. The
            `keep_` options count those as old, and prune them.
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
        maintain: bool = True,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_within: timedelta | None = None,
        keep_best: int | None = None,
        best_by: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        check_finite: bool = False,
        process_group: "dist.ProcessGroup | None" = None,
        start_over: bool = False,
        handle_signals: bool | Collection[signal.Signals] = False,
        track: Track = "auto",
        staging_bytes: int | None = None,
        timeout: float = TIMEOUT,
        codec: Codec = Encoding.codec,
        chunk_bytes: int = Encoding.chunk_bytes,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._preemption: Preemption | None = None
        self._stopping, wants_none = False, isinstance(optimizer, list | tuple) and not optimizer
        self._watch = OptimizerWatch(is_on=not wants_none)
        ranks = self._ranks = Ranks(timeout, process_group)
        with ranks.all_or_none():
            self._state = checked_state(state)
            warn_of_shared_generators(state or {})
            signals = to_signals(handle_signals)
            self._folder = Folder(url, storage_options)
            options = SaverOptions(
                self._folder,
                "checkpoints",
                Encoding(codec, chunk_bytes),
                staging_bytes,
                Retention(keep_last, keep_every, keep_within, keep_best, best_by, best_mode),
                track,
                may_append=to_flag(start_over, "start_over"),
                capture=partial(capture_training_state, state=self._state),
                maintain=to_flag(maintain, "maintain"),
                refuses="all" if to_flag(check_finite, "check_finite") else "nothing",
            )
            self._saver = Saver(model, optimizer, ranks, options)
        ranks.agree(partial(bool, signals), _check_all_handle_signals)
        self._saver.attach()
        self._timer = Timer(ranks)
        try:
            self._preemption = Preemption(signals, ranks) if signals else None
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(
        self, step: int, *, extra: Any = None, full: bool = False, tag: str | None = None
    ) -> Future[Version]:
        """Copies what changed, and writes it in the background. `extra` is JSON.

        The future resolves once the version is durable. If it fails, that is logged, and its rows
        go into the next save. The next `save`, `wait` or `close` does its work and then raises it.
        """
        future = self._saver.save(SaveRequest(step, extra, full, tag))
        self._timer.restart()
        self._watch.note_save(self._saver.model.live)
        return future

    def stats(self) -> dict[str, float]:
        """Numbers for any logger. It does no I/O, and involves no other rank."""
        return self._saver.stats()

    def due(self, seconds: float) -> bool:
        """True on all ranks at once, when that long has passed since the last save or attaching."""
        self._saver.check("due")
        return self._timer.has_passed(seconds)

    def restore(
        self,
        version: VersionName | None = None,
        *,
        step: int | None = None,
        source: Url | DeltaStore | None = None,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
        state: Collection[str] | None = None,
    ) -> Version | None:
        """Loads a version in place, by default the newest. Returns None if there is none yet.

        It writes nothing to the store. After restoring an older version, saving goes on from there.

        Args:
            source: Another store to load from. The next save is a first, full one.
            strict: If False, a table may have grown, and what does not match is left alone and
                listed in the result's `skipped`.
            rename: Maps name prefixes in the store to prefixes in the model.
            state: The names of the objects in `state=` to load. The default is all. A scheduler
                that is left out keeps the learning rates that it has set.
        """

        def request() -> RestoreRequest:
            folder = self._folder if source is None else folder_of(source, self._folder, "source")
            names = list(self._state) if state is None else to_names(state, "state")
            for name in set(names) - self._state.keys():
                raise InvalidInputError(
                    f"state names {name!r}, which the Checkpointer was not given."
                )
            return RestoreRequest(
                folder,
                str(folder) == str(self._folder),
                *to_version_or_step(version, step),
                strict=to_flag(strict, "strict"),
                rename=to_rename(rename),
                state=self._state,
                chosen=None if state is None else names,
            )

        attempt = partial(self._saver.in_turn, "restore", partial(self._restore, request))
        return moving_on(attempt, version, step)

    def _restore(self, checked_request: Callable[[], RestoreRequest]) -> Version | None:
        ranks, model, started = self._ranks, self._saver.model, time.perf_counter()
        with ranks.hang_up_if_interrupted():
            with ranks.all_or_none():
                request = checked_request()
            committer = Committer(request.folder, "checkpoints")
            found = find_version(request, committer, ranks)
            if found is None:
                return None
            model.refresh()
            plan = plan_restore(request, found, model.live, model.layout.tables, ranks)
            own = committer if request.is_own else None
            self._saver.go_on_from(plan, own, renamed=bool(request.rename))
        self._watch.note_own_write()
        log_loaded("Restored", plan, started)
        return dataclasses.replace(found.version, skipped=plan.skipped)

    def revert(
        self,
        rows: Mapping[str, Any],
        version: VersionName | None = None,
        *,
        step: int | None = None,
        raw: bool = False,
    ) -> None:
        """Loads just those rows, with their optimizer state, from that version into the model.

        `rows` maps tables to ids, and is the same on all ranks. The next save holds them.
        """
        self._watch.note_own_write()
        self._saver.revert(rows, version, step, raw)

    def erase(self, rows: Mapping[str, Any], *, raw: bool = False) -> Erased:
        """Zeroes or deletes those rows in the model, and erases them from every version."""
        self._watch.note_own_write()
        return self._saver.erase(rows, raw)

    def mark_dirty(self, table: str, ids: Any = None) -> None:
        """Says that rows, by default all, were written in a way that tracking cannot see.

        Only SSD tables and `track="marks"` need it. `ids` are those of the whole table. Each
        rank notes the ones that it holds.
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
        """Waits for the pending save, and removes any hooks. Closing twice is harmless.

        It waits for background maintenance too, unless a stop was requested.
        """
        try:
            self._saver.close(cancel_compaction=self._stopping)
        finally:
            self._timer.close()
            if self._preemption is not None:
                self._preemption.close()


def _check_all_handle_signals(handles: list[bool]) -> None:
    if any(handles) and not all(handles):
        raise InvalidInputError("Only some ranks pass handle_signals=. Pass it on all or on none.")
