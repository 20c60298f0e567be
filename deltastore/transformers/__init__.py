"""Incremental checkpoints under Hugging Face's Trainer. Importing it needs `transformers`."""

try:
    import transformers
except ImportError as error:
    raise ImportError(
        "deltastore.transformers needs Transformers: pip install transformers accelerate"
    ) from error

from deltastore.transformers.trainer import DeltaTrainer, DeltaTrainerMixin

__all__ = ["DeltaTrainer", "DeltaTrainerMixin"]
