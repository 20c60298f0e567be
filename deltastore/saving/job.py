"""One save on one rank, from the staged copy to the committed version."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from deltastore.errors import DeltaStoreError, MismatchError
from deltastore.model.live_model import weight_key
from deltastore.model.parameter_state import OPTIMIZER
from deltastore.model.training_state import RANDOM
from deltastore.saving.copying import Staged
from deltastore.saving.ranks import Ranks
from deltastore.saving.tracked_model import TrackedModel
from deltastore.storage.arrays import Encoding
from deltastore.storage.folder import Folder
from deltastore.store.format import tagged_json as tree
from deltastore.store.format.records import Record
from deltastore.store.format.schema import Table
from deltastore.store.format.tagged_json import Encoded, Tagged
from deltastore.store.read import dense
from deltastore.store.read.layer import build_manifest, seal_layer
from deltastore.store.read.pack import write_pack
from deltastore.store.write.committer import Committer
from deltastore.store.write.layer_writer import LayerWriter, Share
from deltastore.tables.shard import Region


@dataclass(frozen=True)
class Intent:
    """What all ranks agreed to write. `whole` names the tables that start afresh."""

    path: str
    step: int
    extra: Any
    full: bool
    restored_from: int | None
    tables: Mapping[str, Table]
    whole: frozenset[str]


@dataclass(frozen=True)
class _Offer:
    """A rank's digests of its replicas, and the entries of tables that rank 0 may not hold."""

    replicas: Mapping[Region, bytes]
    entries: Mapping[str, Encoded]


class Save:
    """`stage` runs in the training thread, and `finish` in the background whatever came of it."""

    def __init__(
        self,
        intent: Intent,
        folder: Folder,
        encoding: Encoding,
        model: TrackedModel,
        ranks: Ranks,
        committer: Committer,
    ) -> None:
        self.intent, self.writer = intent, LayerWriter(folder, intent.path, encoding)
        self._folder, self._encoding, self._model = folder, encoding, model
        self._ranks, self._committer = ranks, committer
        self._staged: Staged | Exception = DeltaStoreError("The save was interrupted. Save again.")
        self._replicas: dict[Region, bytes] = {}

    @property
    def borrows(self) -> bool:
        """Whether `finish` reads the model's own memory."""
        return isinstance(self._staged, Staged) and not self._staged.detached

    def stage(self, gather: Callable[[], Staged]) -> None:
        try:
            staged = gather()
            for shard, tracker in self._model.shards:
                if shard.region in self._model.layout.writers:
                    self._replicas[shard.region] = tracker.digest()
            self._staged = staged
        except Exception as error:
            self._staged = error

    def finish(self) -> Record:
        try:
            with self.writer:
                known = self._ranks.agree(self._offer, self._merge)
                return self._ranks.agree(lambda: self._write(known), self._commit)
        except BaseException:
            if not self._ranks.rank:
                self._committer.abandon(self.intent.path)
            raise

    @property
    def _own(self) -> Staged:
        if isinstance(self._staged, Exception):
            raise self._staged
        return self._staged

    def _offer(self) -> _Offer:
        entries = self._own.dense
        own = [shard.region for shard, _ in self._model.shards if self._model.writes(shard)]
        firsts = [region for region in own if not region.rows.start and not region.span[0]]
        keys = [OPTIMIZER + weight_key(region.table) for region in firsts]
        return _Offer(self._replicas, {key: entries[key] for key in keys if key in entries})

    def _merge(self, offers: list[_Offer]) -> dict[str, bytes]:
        """Completes rank 0's entries, and returns their digests so that nobody repeats them."""
        first: dict[Region, tuple[int, bytes]] = {}
        for rank, offer in enumerate(offers):
            self._own.dense.update(offer.entries)
            for region, digest in offer.replicas.items():
                other, expected = first.setdefault(region, (rank, digest))
                if digest != expected:
                    raise MismatchError(
                        f"Ranks {other} and {rank} hold different copies of table "
                        f"{region.table!r}. Bring them in sync before saving: under 2D sharding, "
                        "call sync(), and otherwise wrap the model in DistributedDataParallel."
                    )
        if len(offers) == 1:
            return {}
        return {key: dense.digest(entry) for key, entry in self._own.dense.items()}

    def _write(self, known: Mapping[str, bytes]) -> tuple[Share, list[str]]:
        with self.writer:  # No thread may still be writing once this rank has reported.
            for plan, ids, values in self._own.rows:
                self.writer.append(plan, ids, values)
            entries = self._own.dense
            if self._ranks.rank:
                tables = {OPTIMIZER + weight_key(table) for table in self.intent.tables}
                absent = tree.encode(Tagged(dense.ABSENT, None), "")
                lacking = dict.fromkeys(sorted(known.keys() - entries.keys() - tables), absent)
                entries = {k: e for k, e in entries.items() if dense.digest(e) != known.get(k)}
                entries |= lacking
            if entries:
                write_pack(self.writer, self._ranks.rank, entries)
            varying = [
                key
                for key, entry in entries.items()
                if self._ranks.rank and key != RANDOM and tree.tag_of(entry.node) != dense.SHARDED
            ]
            return self.writer.finish(), varying

    def _commit(self, reports: list[tuple[Share, list[str]]]) -> Record:
        intent, shares = self.intent, [share for share, _ in reports]
        varying = {key for _, keys in reports for key in keys}
        manifest = build_manifest(
            self._encoding.codec, intent.tables, intent.whole, shares, len(shares), varying
        )
        return self._committer.commit(
            seal_layer(self._folder, intent.path, manifest, shares),
            full=intent.full,
            step=intent.step,
            extra=intent.extra,
            restored_from=intent.restored_from,
        )
