"""What a training script uses: `Checkpointer`, and `Batches` for its loader's position."""

from deltastore.training.batches import Batches
from deltastore.training.checkpointer import Checkpointer
from deltastore.training.estimating import Estimate, estimate
from deltastore.training.pointers import (
    PointerWriter,
    check_undoes_no_edit,
    drop_versions,
    follow,
    open_version,
    prefixed_stats,
    trainers_checkpointer,
    wait_for_all_pointers,
)
