"""Incremental checkpoints under Lightning's Trainer. Importing it needs the `lightning` package.

`DeltaCheckpoint` saves a version, and then writes Lightning's `.ckpt` file as a pointer to it.
"""

try:
    import lightning.pytorch
except ImportError as error:
    raise ImportError("deltastore.lightning needs Lightning: pip install lightning") from error

from deltastore.lightning.callback import DeltaCheckpoint
from deltastore.lightning.pointer import load_from_checkpoint

__all__ = ["DeltaCheckpoint", "load_from_checkpoint"]
