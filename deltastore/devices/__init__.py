"""Moves values between the host and a device, which is anything that is not the CPU.

`runtime` holds every call on streams, events and pinned memory. The rest is built on it.
"""

from deltastore.devices.runtime import pinned_bytes, queue_behind, wait_for_device
from deltastore.devices.to_device import upload, upload_rows
from deltastore.devices.to_host import Download, HeldDownload

__all__ = [
    "Download",
    "HeldDownload",
    "pinned_bytes",
    "queue_behind",
    "upload",
    "upload_rows",
    "wait_for_device",
]
