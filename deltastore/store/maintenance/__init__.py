"""Compacts, prunes, tags, copies and verifies a store, safely beside its writer and readers."""

from deltastore.store.maintenance.automatic import Maintainer
from deltastore.store.maintenance.compaction import compact_version
from deltastore.store.maintenance.erasing import Erased, check_can_erase, erase_rows
from deltastore.store.maintenance.mirroring import mirror_store
from deltastore.store.maintenance.pruning import Pruned, prune_store
from deltastore.store.maintenance.repair import Repaired, repair_store
from deltastore.store.maintenance.retention import Retention
from deltastore.store.maintenance.reverting import (
    check_can_revert,
    check_chosen,
    earlier_ids,
    revert_rows,
    would_undo_revert,
)
from deltastore.store.maintenance.rollback import roll_back
from deltastore.store.maintenance.tagging import (
    check_can_tag,
    tag_if_it_opens,
    tag_version,
    untag_version,
)
from deltastore.store.maintenance.verification import Problem, Report, verify_store
