"""Sees to it that what several ranks hold is written once, and that their copies agree.

The leader writes every dense entry. Another rank writes only those in which it differs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deltastore.errors import MismatchError
from deltastore.model import LiveModel
from deltastore.saving.tracked_model import TrackedModel
from deltastore.store.format import (
    ABSENT,
    OPTIMIZER,
    RANDOM,
    SHARDED,
    Encoded,
    Tagged,
    encode_tagged,
    entry_digest,
    name_in_model,
    tag_of,
    weight_key,
)
from deltastore.tables import Region, Shard
from deltastore.trackers import Tracker, digest_of_rows


@dataclass(frozen=True)
class RankReport:
    """What a rank tells the leader before anyone writes dense state.

    `replicas` has a digest of each shard that other ranks hold too. `entries` are those that the
    leader may lack, because they go with a table or a module that it does not hold.
    """

    replicas: Mapping[Region, bytes]
    entries: Mapping[str, Encoded]

    @staticmethod
    def of(model: TrackedModel, dense: Mapping[str, Encoded]) -> "RankReport":
        replicas, keys, modules = {}, set(), set()
        for shard, tracker in model.shards:
            region = shard.region
            if region in model.layout.writers:
                replicas[region] = _digest(shard, tracker)
            if region.is_first and model.writes(shard):
                keys.add(OPTIMIZER + weight_key(region.table))
                modules.add(model.live.local_module_of(region.table))
        prefixes = tuple(prefix for prefix in modules if prefix is not None)
        if prefixes:
            keys |= {key for key in dense if (name_in_model(key) or "").startswith(prefixes)}
        return RankReport(replicas, {key: entry for key, entry in dense.items() if key in keys})


def _digest(shard: Shard, tracker: Tracker) -> bytes:
    if not shard.per_replica:
        return tracker.digest()
    shared = [column for name, column in shard.tensors().items() if name not in shard.per_replica]
    return digest_of_rows(shared)


def merge_reports(reports: Sequence[RankReport], dense: dict[str, Encoded]) -> dict[str, bytes]:
    """Runs on the leader. Completes its `dense`, and returns the digest of each entry."""
    first: dict[Region, tuple[int, bytes]] = {}
    for rank, report in enumerate(reports):
        dense.update(report.entries)
        for region, own in report.replicas.items():
            other, expected = first.setdefault(region, (rank, own))
            if own != expected:
                raise MismatchError(
                    f"Ranks {other} and {rank} hold different copies of table "
                    f"{region.table!r}. Bring them in sync before saving: under 2D sharding, "
                    "call sync(), and otherwise wrap the model in DistributedDataParallel."
                )
    if len(reports) == 1:
        return {}  # Nobody would compare them.
    return {key: entry_digest(entry) for key, entry in dense.items()}


def entries_to_write(
    dense: Mapping[str, Encoded], leader_has: Mapping[str, bytes], model: LiveModel
) -> dict[str, Encoded]:
    """For another rank: its entries that differ from the leader's, and a tag for those it lacks."""
    entries = {key: e for key, e in dense.items() if entry_digest(e) != leader_has.get(key)}
    for key in sorted(leader_has.keys() - dense.keys()):
        if not model.entry_is_elsewhere(key):
            entries[key] = encode_tagged(Tagged(ABSENT, None), key)
    return entries


def varying_keys(entries: Mapping[str, Encoded]) -> list[str]:
    """Those that a restore on another world size must warn of. The rest differ by design."""
    return [
        key for key, entry in entries.items() if key != RANDOM and tag_of(entry.node) != SHARDED
    ]
