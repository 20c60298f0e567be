"""Moves values between the host and a device, which is anything that is not the CPU.

`runtime` holds every call on streams, events and pinned memory. The rest is built on it.
"""

from deltastore.devices.arrays import Values, dtype_name, reachable, to_numpy, to_torch
from deltastore.devices.copies import (
    Download,
    HeldDownload,
    upload,
    upload_beside_training,
    upload_rows,
)
from deltastore.devices.runtime import (
    Task,
    pinned_bytes,
    queue_behind,
    run_on_cores,
    wait_for_device,
)
