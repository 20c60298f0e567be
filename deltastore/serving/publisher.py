"""A weights-only stream of a model in training, for followers."""

import os
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self

import torch.distributed as dist
from torch import nn

from deltastore.errors import InvalidInputError
from deltastore.model import LiveModel, capture_model
from deltastore.ranks import TIMEOUT, Ranks
from deltastore.saving import Saver, SaveRequest, SaverOptions, Track
from deltastore.serving.published import PRECISIONS, PublishedShard
from deltastore.serving.ranking import RANKINGS, Ranking
from deltastore.serving.stream import StreamGuard
from deltastore.storage import Codec, Encoding, Folder, Url
from deltastore.store import Version, to_choice, to_flag, to_number
from deltastore.store.format import IDENTITIES, MODEL, WEIGHT, Encoded, Tagged
from deltastore.store.maintenance import Erased, Retention


class Publisher:
    """Writes weights, identities and dense state into a store of its own. Training cannot resume
    from it. The first publish is full. One fails if weights have turned NaN or infinite, or would
    in that precision. Otherwise it behaves as a `Checkpointer` does.

    Args:
        precision: Of the tables' weights. "fp32" leaves them as they are.
        fraction: A publish sends at most this many rows per row touched since the last one. The
            rest wait. Slots whose identity changed are sent on top of that.
        rank_by: Which rows go first: those furthest from what followers have, those with the
            largest momentum, or those whose momentum has changed most since they were sent. The
            default is the last where every table has momentum, and else the first. "impact"
            weights the first by how often a row has been touched lately.
        optimizer: The torch optimizers of tables that are not fused.
        start_over: Lets a model replace the stream though it was not restored, and begins at less
            than half of the stream's step.
    """

    def __init__(
        self,
        model: nn.Module,
        url: Url,
        *,
        precision: Literal["fp32", "fp16", "int8", "int4"] = "fp32",
        fraction: float = 1.0,
        rank_by: Literal["weight_change", "momentum", "momentum_diff", "impact"] | None = None,
        optimizer: Any = None,
        track: Track = "auto",
        start_over: bool = False,
        maintain: bool = True,
        keep_last: int | None = None,
        staging_bytes: int | None = None,
        process_group: "dist.ProcessGroup | None" = None,
        timeout: float = TIMEOUT,
        codec: Codec = Encoding.codec,
        chunk_bytes: int = Encoding.chunk_bytes,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._last: SaveRequest | None = None
        self._process = os.getpid()
        ranks = Ranks(timeout, process_group)
        with ranks.all_or_none():
            start_over = to_flag(start_over, "start_over")
            _check_options(precision, fraction, rank_by)
            self._ranking = Ranking(fraction, rank_by) if fraction < 1 else None
            options = SaverOptions(
                Folder(url, storage_options),
                "published",
                Encoding(codec, chunk_bytes),
                staging_bytes,
                Retention(keep_last),
                track,
                may_append=True,
                capture=_capture,
                view=partial(PublishedShard, precision),
                on_saved=self._ranking.mark_saved if self._ranking else None,
                maintain=to_flag(maintain, "maintain"),
                refuses="turns",
                before_draft=StreamGuard(start_over=start_over),
                continues_stream=not start_over,
            )
            self._saver = Saver(model, optimizer, ranks, options)
        self._saver.attach(self._ranking.check if self._ranking else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._close(flush=kind is None)

    def publish(
        self, step: int, *, extra: Any = None, flush: bool = False, tag: str | None = None
    ) -> Future[Version]:
        """Like `Checkpointer.save`. `flush` sends every row that is waiting."""
        flush = to_flag(flush, "flush")
        select = partial(self._ranking.select, flush=flush) if self._ranking else None
        future = self._saver.save(SaveRequest(step, extra, tag=tag), select)
        self._last = SaveRequest(step, extra)
        return future

    def stats(self) -> dict[str, float]:
        """As `Checkpointer.stats`."""
        return self._saver.stats()

    def erase(self, rows: Mapping[str, Any], *, raw: bool = False) -> Erased:
        """As `Checkpointer.erase`, for the stream."""
        return self._saver.erase(rows, raw)

    def mark_dirty(self, table: str, ids: Any = None) -> None:
        """Says that rows, by default all, were written in a way that tracking cannot see."""
        self._saver.mark_dirty(table, ids)

    def wait(self) -> None:
        """Returns once the pending publish is durable, or raises its error."""
        self._saver.wait()

    def close(self) -> None:
        """Sends the rows that wait, unless an exception is being handled. Then it waits."""
        self._close(flush=sys.exception() is None)

    def _close(self, *, flush: bool) -> None:
        ranking, last, self._last = self._ranking, self._last, None
        try:
            flush = flush and self._process == os.getpid()
            if flush and ranking and last and self._saver.any_rank(ranking.has_backlog):
                self.publish(last.step, extra=last.extra, flush=True)
        finally:
            self._last = None
            self._saver.close()


def _check_options(precision: str, fraction: float, rank_by: str | None) -> None:
    to_choice(precision, "precision", PRECISIONS)
    if rank_by is not None:
        to_choice(rank_by, "rank_by", RANKINGS)
    if not 0 < to_number(fraction, "fraction") <= 1:
        raise InvalidInputError(f"fraction must be above 0 and at most 1, not {fraction!r}.")


def _capture(model: LiveModel) -> dict[str, Encoded]:
    """The model's dense state, less the keys that point to a column which is not published."""
    entries = capture_model(model)
    for key, value in model.dense.items():
        if isinstance(value, Tagged):
            _, column = value.value
            if column not in (WEIGHT, IDENTITIES, None):
                del entries[MODEL + key]
    return entries
