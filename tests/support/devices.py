"""Runs one test body on the fake device, and on CUDA where there is a GPU."""

import contextlib
import functools
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from deltastore.devices import runtime
from tests.support.needs import needs_fake_device
from tests.support.processes import on_ranks


def on_each_device(test):
    """The test's argument `rig` is a `Fake`, in a process of its own, and then a `Cuda`."""

    fake = pytest.param("fake", marks=needs_fake_device)

    @pytest.mark.parametrize("rig", [fake, pytest.param("cuda", marks=pytest.mark.cuda)])
    @functools.wraps(test)
    def run(rig, **arguments):
        if rig == "cuda":
            with cuda() as rig:
                test(rig=rig, **arguments)
        elif not dist.is_initialized():
            on_ranks(1, functools.partial(run, rig, **arguments))
        else:
            rig = Fake()
            test(rig=rig, **arguments)
            assert not rig.streams.races

    return run


def tbe_class_and_specs(rows, dim, location, compute):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    specs = [(n, dim, ops.EmbeddingLocation[location], ops.ComputeDevice[compute]) for n in rows]
    return ops.SplitTableBatchedEmbeddingBagsCodegen, specs


class Fake:
    is_real = False

    def __init__(self):
        from tests.support import fake_device, fake_streams

        self.device, self.streams = fake_device.DEVICE, fake_streams
        self.new_stream = fake_streams.on_new_stream

    def keep_busy(self):
        """Here, whatever is queued stays undone until the host waits."""

    @contextlib.contextmanager
    def counting_waits(self):
        self.streams.waits.clear()
        yield (waits := [])
        waits += self.streams.waits

    def tbe(self, rows, dim, cache=None, **options):
        from tests.support.fake_kernels import CachedTbe, move_to_device

        kind, specs = tbe_class_and_specs(rows, dim, "HOST", "CPU")
        tbe = CachedTbe(specs, **cache, **options) if cache else kind(specs, **options)
        return move_to_device(tbe)

    def sharded(self, make, **options):
        """A TorchRec job with its fused kernels on the device."""
        from tests.support.fake_kernels import move_to_device

        job = make(**options)
        sparse = job.model.module.sparse
        for lookup in getattr(sparse, "_embedding_module", sparse)._lookups:
            for owner in lookup._emb_modules:
                move_to_device(owner.emb_module, output=False)
        return job


class Cuda:
    is_real = True
    device = torch.device("cuda", 0)

    def new_stream(self):
        return torch.cuda.stream(torch.cuda.Stream())

    def keep_busy(self):
        """Holds the current stream up for a tenth of a second, so that a missing wait shows."""
        torch.cuda._sleep(200_000_000)

    @contextlib.contextmanager
    def counting_waits(self):
        """Torch reports its own waits. It leaves out those for a whole device or an event."""
        waits, synchronize = [], torch.accelerator.synchronize

        class Event:
            def __init__(self, device):
                self._event, self._waited = record_event(device), False

            def query(self):
                return self._waited

            def synchronize(self):
                if threading.current_thread() is threading.main_thread():
                    waits.append("event")
                self._event.synchronize()
                self._waited = True

        def for_device(device):
            waits.append("device")
            synchronize(device)

        record_event = runtime.record_event
        with (
            mock.patch.object(runtime, "record_event", Event),
            mock.patch.object(torch.accelerator, "synchronize", for_device),
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield waits
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits += [f"{w.filename}:{w.lineno}" for w in caught if "called a synchr" in str(w.message)]

    def tbe(self, rows, dim, cache=None, **options):
        needs_fbgemm_cuda()
        location = "MANAGED_CACHING" if cache else "DEVICE"
        kind, specs = tbe_class_and_specs(rows, dim, location, "CUDA")
        return kind(specs, **(cache or {}), **options)

    def sharded(self, make, **options):
        needs_fbgemm_cuda()
        return make(**options, device=self.device)


@contextlib.contextmanager
def cuda():
    """With an NCCL group of one rank."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield Cuda()
    finally:
        dist.destroy_process_group()


def needs_fbgemm_cuda():
    fbgemm = pytest.importorskip("fbgemm_gpu")
    if fbgemm.__variant__ != "cuda":
        pytest.skip("needs FBGEMM's CUDA build")
