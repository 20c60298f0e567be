"""A weights-only stream of a model in training, for followers."""

from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self

from torch import nn

from deltastore.errors import InvalidInputError
from deltastore.loading.dense import capture_model
from deltastore.saving.saver import STAGING_BYTES, TIMEOUT, Saver
from deltastore.serving.published import PRECISIONS, PublishedShard
from deltastore.serving.ranking import RANKINGS, Priorities
from deltastore.storage.arrays import Encoding
from deltastore.storage.codecs import Codec
from deltastore.storage.folder import Folder, Url
from deltastore.store.format.schema import IDENTITIES, WEIGHT
from deltastore.store.format.tagged_json import Encoded, Tagged
from deltastore.store.read.dense import MODEL
from deltastore.store.version import Version


class Publisher:
    """Writes weights, identities and dense state into a store of its own. Training cannot resume
    from it. The first publish is full. Otherwise it behaves as a `Checkpointer` does.

    Args:
        precision: Of the tables' weights. "fp32" leaves them as they are.
        fraction: A publish sends at most this many rows per row touched since the last one. The
            rest wait. Slots whose identity changed are sent on top of that.
        rank_by: Which rows go first: those furthest from what followers have, those with the
            largest momentum, or those whose momentum has changed most since they were sent. The
            default is the last where every table has momentum, and else the first.
        optimizer: The torch optimizers of tables that are not fused.
    """

    def __init__(
        self,
        model: nn.Module,
        url: Url,
        *,
        precision: Literal["fp32", "fp16", "int8", "int4"] = "fp32",
        fraction: float = 1.0,
        rank_by: Literal["weight_change", "momentum", "momentum_diff"] | None = None,
        optimizer: Any = None,
        keep_last: int | None = None,
        staging_bytes: int = STAGING_BYTES,
        timeout: float = TIMEOUT,
        codec: Codec = Encoding.codec,
        chunk_bytes: int = Encoding.chunk_bytes,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        for name, value, known in (
            ("precision", precision, PRECISIONS),
            ("rank_by", rank_by, RANKINGS),
        ):
            if value not in known and (name, value) != ("rank_by", None):
                raise InvalidInputError(f"{name} must be one of {list(known)}, not {value!r}.")
        if not isinstance(fraction, int | float) or not 0 < fraction <= 1:
            raise InvalidInputError(f"fraction must be above 0 and at most 1, not {fraction!r}.")
        self._priorities = Priorities(fraction, rank_by) if fraction < 1 else None
        self._saver = Saver(
            model,
            optimizer,
            Folder(url, storage_options),
            "published",
            Encoding(codec, chunk_bytes),
            staging_bytes=staging_bytes,
            timeout=timeout,
            keep_last=keep_last,
            may_append=True,
            view=partial(PublishedShard, precision),
            chooser=self._priorities,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def publish(self, step: int, *, extra: Any = None, flush: bool = False) -> Future[Version]:
        """Like `Checkpointer.save`. `flush` sends every row that is waiting."""
        if self._priorities is not None:
            self._priorities.flush = bool(flush)
        return self._saver.save(step, extra, False, self._capture)

    def mark_dirty(self, table: str, ids: Any = None) -> None:
        """Says that rows, by default all, were written in a way that tracking cannot see."""
        self._saver.check_open()
        self._saver.model.mark_dirty(table, ids)

    def wait(self) -> None:
        """Returns once the pending publish is durable, or raises its error."""
        self._saver.wait()

    def close(self) -> None:
        """Waits for the pending publish, and removes the hooks. Rows that wait are not sent."""
        self._saver.close()

    def _capture(self) -> dict[str, Encoded]:
        live = self._saver.model.live
        entries = capture_model(live)
        for key, value in live.dense.items():
            if isinstance(value, Tagged) and value.value[1] not in (WEIGHT, IDENTITIES, None):
                del entries[MODEL + key]
        return entries
