"""Sees to it that what several ranks hold is written once, and that their copies agree.

The leader writes every dense entry. Another rank writes only those in which it differs.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from deltastore.errors import MismatchError
from deltastore.model import LiveModel
from deltastore.saving.dense_changes import SettledEntry
from deltastore.saving.tracked_model import TrackedModel
from deltastore.store.format import (
    ABSENT,
    OPTIMIZER,
    RANDOM,
    SHARDED,
    Encoded,
    Patched,
    Tagged,
    encode_tagged,
    entry_digest,
    name_in_model,
    tag_of,
    weight_key,
)
from deltastore.tables import Region
from deltastore.trackers import digest_of_rows


@dataclass(frozen=True)
class RankReport:
    """What a rank tells the leader before anyone writes dense state.

    `replicas` has a digest of each shard that other ranks hold too. `entries` are those that the
    leader may lack, because they go with a table or a module that it does not hold.
    """

    replicas: Mapping[Region, bytes]
    entries: Mapping[str, Encoded]


def replica_digests(model: TrackedModel) -> dict[Region, bytes]:
    return {
        shard.region: digest_of_rows(
            [column for name, column in shard.in_memory().items() if name not in shard.per_replica]
        )
        for shard, _ in model.shards
        if shard.region in model.layout.writers
    }


def keys_for_leader(model: TrackedModel, dense: Collection[str]) -> set[str]:
    """Those of the `entries` of this rank's report."""
    tables = [s.region.table for s, _ in model.shards if s.region.is_first and model.writes(s)]
    keys = {OPTIMIZER + weight_key(table) for table in tables}
    modules = map(model.live.local_module_of, tables)
    prefixes = tuple({prefix for prefix in modules if prefix is not None})
    return {key for key in dense if key in keys or (name_in_model(key) or "").startswith(prefixes)}


def check_replicas(reports: Sequence[RankReport]) -> None:
    first: dict[Region, tuple[int, bytes]] = {}
    for rank, report in enumerate(reports):
        for region, own in report.replicas.items():
            other, expected = first.setdefault(region, (rank, own))
            if own != expected:
                raise MismatchError(
                    f"Ranks {other} and {rank} hold different copies of table "
                    f"{region.table!r}. Bring them in sync before saving: under 2D sharding, "
                    "call sync(), and otherwise wrap the model in DistributedDataParallel."
                )


def digest_of(entry: SettledEntry) -> bytes:
    if entry.saved is not None:
        return entry.saved.digest(entry.node)
    return entry_digest(Encoded(entry.node, list(entry.whole or ())))


def absent_entries(keys: Collection[str], model: LiveModel) -> dict[str, Encoded]:
    """A tag for each of the leader's entries that this rank lacks."""
    lacking = (key for key in sorted(keys) if not model.entry_is_elsewhere(key))
    return {key: encode_tagged(Tagged(ABSENT, None), key) for key in lacking}


def varying_keys(entries: Mapping[str, Encoded | Patched]) -> list[str]:
    """Those that a restore on another world size must warn of. The rest differ by design."""
    return [
        key for key, entry in entries.items() if key != RANDOM and tag_of(entry.node) != SHARDED
    ]
