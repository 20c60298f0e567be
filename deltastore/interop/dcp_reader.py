"""Lets `torch.distributed.checkpoint.load` read a store, with no export."""

import dataclasses
import io
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint import StorageReader
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from deltastore.devices import to_torch
from deltastore.errors import InvalidInputError, MismatchError
from deltastore.interop.dcp_entries import Entries
from deltastore.interop.foreign import Source
from deltastore.storage import Folder, Url
from deltastore.store import VersionName, to_version_or_step
from deltastore.store.read import History, Snapshot


class DcpReader(StorageReader):
    """Pass it as `storage_reader=`. The keys are those of the `dcp` export.

    It stands for one version: by default the newest when it is made, as the coordinating rank sees
    that. Each rank fetches only the rows that it holds.
    """

    def __init__(
        self,
        url: Url,
        *,
        version: VersionName | None = None,
        step: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        # Here and not in `read_metadata`, whose errors `dcp.load` swallows.
        self._folder = Folder(url, storage_options)
        self._number, self._entries = self._open(*to_version_or_step(version, step))

    def _open(self, version: VersionName | None, step: int | None = None) -> tuple[int, Entries]:
        history = History.open(self._folder)
        record = history.resolve(version, step)
        return record.number, Entries.of(Snapshot.open(history, record))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            raise InvalidInputError("A DcpReader has its own URL. Leave checkpoint_id out.")

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return _metadata(self._entries)

    def set_up_storage_reader(self, metadata: dcp.Metadata, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """A writer may have committed while the ranks were making their readers."""
        return [dataclasses.replace(plan, storage_data=self._number) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        entries = self._entries
        if plan.storage_data not in (None, self._number):
            _, entries = self._open(plan.storage_data)
            if _metadata(entries) != _metadata(self._entries):
                raise MismatchError("The ranks found versions of different shapes. Name one.")
        for item in plan.items:
            key = item.storage_index.fqn
            if item.type == LoadItemType.BYTE_IO:
                buffer = io.BytesIO()
                torch.save(entries.values[key], buffer)
                buffer.seek(0)
                planner.load_bytes(item, buffer)
            else:
                target = planner.resolve_tensor(item).detach()
                _copy(entries.tensors[key], item, target)
                planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _metadata(entries: Entries) -> dcp.Metadata:
    """Each tensor is one chunk, of which any box can be read."""
    found: dict[str, Any] = {key: dcp.BytesStorageMetadata() for key in entries.values}
    for key, source in entries.tensors.items():
        size = torch.Size(source.shape)
        chunk = dcp.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        properties = dcp.TensorProperties(getattr(torch, source.dtype))
        found[key] = dcp.TensorStorageMetadata(properties, size, [chunk])
    return dcp.Metadata(found, planner_data=entries.paths, version="1.0.0")


def _copy(source: Source, item: ReadItem, target: torch.Tensor) -> None:
    if not source.shape:
        target.copy_(to_torch(source.whole()))
        return
    box = zip(item.storage_offsets, item.lengths, strict=True)
    rows, *across = (slice(at, at + size) for at, size in box)
    done = 0
    for piece in source.pieces(range(rows.start, rows.stop)):
        target[done : done + len(piece)].copy_(to_torch(piece[:, *across].copy()))
        done += len(piece)
