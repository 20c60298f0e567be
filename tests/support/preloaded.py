"""What the server of `processes.py` loads once, so that the hundreds that it forks need not."""

import contextlib
import gc
import importlib

import numpy as np

from deltastore.kernels import fingerprints

MODULES = """
    pytest torch._dynamo tests.support.plain tests.support.recommender
    deltastore.serving deltastore.cli numcodecs ml_dtypes
    torch.distributed.fsdp torch.distributed.checkpoint
    torchrec.distributed.fp_embeddingbag torchrec.distributed.train_pipeline
    torchrec.distributed.sharding.dynamic_sharding torchrec.metrics.metric_module
"""

gc.set_threshold(20_000)
for module in MODULES.split():
    with contextlib.suppress(ImportError):
        importlib.import_module(module)

# The scan's kernels for the usual tables, with and without optimizer state.
for width in (4, 8, 16, 24, 256):
    weights, rowwise = np.zeros((2, width), np.float32), np.zeros(2, np.float32)
    for columns in ([weights], [rowwise, weights], [weights, weights]):
        fingerprints(columns)

gc.freeze()  # A collection would touch, and so copy, all of the server's memory.
