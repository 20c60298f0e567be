"""Moves values between the host and a device, which is anything that is not the CPU.

`runtime` holds every call on streams, events and pinned memory. The rest is built on it.
"""

from deltastore.devices.arrays import Values, dtype_name, reachable, to_numpy, to_torch
from deltastore.devices.cpu import Task, run_on_cores
from deltastore.devices.runtime import pinned_bytes, queue_behind, wait_for_device
from deltastore.devices.to_device import pieces, upload, upload_beside_training, upload_rows
from deltastore.devices.to_host import Download, HeldDownload

__all__ = [
    "Download",
    "HeldDownload",
    "Task",
    "Values",
    "dtype_name",
    "pieces",
    "pinned_bytes",
    "queue_behind",
    "reachable",
    "run_on_cores",
    "to_numpy",
    "to_torch",
    "upload",
    "upload_beside_training",
    "upload_rows",
    "wait_for_device",
]
