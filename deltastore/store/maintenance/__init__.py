"""Compacts, prunes and verifies a store, safely beside its writer, its readers and each other."""

from deltastore.store.maintenance.automatic import compact_and_prune, compact_if_due
from deltastore.store.maintenance.compaction import compact_version, compaction_is_due
from deltastore.store.maintenance.pruning import Pruned, prune_store
from deltastore.store.maintenance.retention import Retention
from deltastore.store.maintenance.upgrading import upgrade_store
from deltastore.store.maintenance.verification import Problem, Report, verify_store

__all__ = [
    "Problem",
    "Pruned",
    "Report",
    "Retention",
    "compact_and_prune",
    "compact_if_due",
    "compact_version",
    "compaction_is_due",
    "prune_store",
    "upgrade_store",
    "verify_store",
]
