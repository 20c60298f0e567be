"""The loops that must run at the speed of memory, as native code for the CPU. Needs no torch."""

from deltastore.kernels.fingerprints import (
    MULTIPLIERS,
    changed_rows,
    fingerprint_keys,
    fingerprints,
)
from deltastore.kernels.rows import flagged, gather, scatter, split_planes
