"""What a training script uses: `Checkpointer`, and `Batches` for its loader's position."""

from deltastore.training.batches import Batches
from deltastore.training.checkpointer import Checkpointer
