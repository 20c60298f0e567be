"""FBGEMM's CPU kernel, shown as if it were on the fake device, with or without a UVM cache."""

import itertools

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)

from tests.support import fake_streams as streams
from tests.support.fake_device import OnDevice, on_device, on_host
from tests.support.ssd_native import features_of


class _ToDevice(torch.autograd.Function):
    forward = staticmethod(lambda _, tensor: OnDevice(tensor))
    backward = staticmethod(lambda _, gradient: gradient.held)


def move_to_device(tbe, *, output=True):
    """To all but its own forward, the TBE's tensors and prepared ids are on the device."""
    tables = on_device([tbe.split_embedding_weights(), tbe.split_optimizer_states()])
    tbe.split_embedding_weights, tbe.split_optimizer_states = (lambda t=t: t for t in tables)
    buffers = {name: getattr(tbe, name) for name in ("hash_size_cumsum", "iter")}
    shown, forward, prepare = on_device(buffers), tbe.forward, tbe.prepare_inputs

    def prepare_on_device(*arguments, **options):
        indices, offsets, *rest = prepare(*arguments, **options)
        return OnDevice(indices), OnDevice(offsets), *rest

    def forward_on_host(*arguments, **options):
        listened_to = tbe.prepare_inputs
        tbe.prepare_inputs = lambda *a, **k: tuple(map(_held, listened_to(*a, **k)))
        tbe._buffers.update(buffers)
        try:
            streams.note_use("the kernel", tables[0][0].held, writes=torch.is_grad_enabled())
            result = forward(*on_host(arguments), **on_host(options))
            return _ToDevice.apply(result) if output else result
        finally:
            tbe.prepare_inputs = listened_to
            tbe._buffers.update(shown)

    tbe.prepare_inputs, tbe.forward = prepare_on_device, forward_on_host
    tbe._buffers.update(shown)
    return tbe


def _held(value):
    return value.held if isinstance(value, OnDevice) else value


class CachedTbe(SplitTableBatchedEmbeddingBagsCodegen):
    """`MANAGED_CACHING` as FBGEMM's source has it, for tables of one width.

    A batch's rows are read from and written to the lines that its prefetch has found. Only `flush`
    and an eviction write a line back. The queues and `reset_cache_states` are FBGEMM's own.
    """

    def __init__(self, *arguments, cache_sets, cache_precision, prefetch_pipeline, **options):
        super().__init__(*arguments, **options)
        self._scratch = self.weights_host.data.view(-1, self.max_D)
        self._uvm, self._locks = self._scratch.clone(), prefetch_pipeline
        self._starts = [0, *itertools.accumulate(rows for rows, *_ in self.embedding_specs)]
        self.lxu_cache_state = torch.full((cache_sets, 32), -1)
        self.lxu_state = torch.zeros(cache_sets, 32, dtype=torch.int64)
        self.lxu_cache_locking_counter = torch.zeros(cache_sets, 32, dtype=torch.int32)
        dtype = cache_precision.as_dtype()
        self.lxu_cache_weights = torch.zeros(cache_sets * 32, self.max_D, dtype=dtype)

    def split_embedding_weights(self):
        if not hasattr(self, "_uvm"):
            return super().split_embedding_weights()
        return [self._uvm[start:stop] for start, stop in itertools.pairwise(self._starts)]

    def flush(self):
        keys = self.lxu_cache_state.view(-1)
        self._uvm[keys[keys >= 0]] = self.lxu_cache_weights[keys >= 0].to(self._uvm.dtype)

    def prefetch(self, indices, offsets):
        self._prefetch(*on_host([indices, offsets]))

    def _prefetch(self, indices, offsets, *_, **__):
        self.timestep += 1
        keys, used = self.lxu_cache_state.view(-1), self.lxu_state.view(-1)
        locks, linear = self.lxu_cache_locking_counter.view(-1), self._linear(indices, offsets)
        used[torch.isin(keys, linear)] = self.timestep
        for key in linear[~torch.isin(linear, keys)].unique():
            free = ((used < self.timestep) & (locks == 0)).nonzero()[:, 0]
            if len(free):
                line = free[used[free].argmin()]
                if keys[line] >= 0:
                    self._uvm[keys[line]] = self.lxu_cache_weights[line]
                keys[line], used[line] = key, self.timestep
                self.lxu_cache_weights[line] = self._uvm[key]
        locks += torch.isin(keys, linear) * self._locks
        self.timesteps_prefetched.append(self.timestep)
        self.lxu_cache_locations_list.append(self._lines(linear))

    def forward(self, indices, offsets):
        if not self.timesteps_prefetched:
            self._prefetch(indices, offsets)
        linear, lines = self._linear(indices, offsets), self.lxu_cache_locations_list[0].long()
        cached = self.lxu_cache_weights[lines].to(self._uvm.dtype)
        self._scratch[linear] = torch.where(lines[:, None] >= 0, cached, self._uvm[linear])

        def after_backward():
            self.lxu_cache_locking_counter.view(-1)[lines[lines >= 0].unique()] -= int(self._locks)
            now, rows = self._lines(linear).long(), self._scratch[linear]
            self.lxu_cache_weights[now[now >= 0]] = rows[now >= 0].to(self.lxu_cache_weights.dtype)
            self._uvm[linear[now < 0]] = rows[now < 0]

        output = super().forward(indices, offsets)
        if output.requires_grad:
            engine = torch.autograd.Variable._execution_engine
            output.register_hook(lambda _: engine.queue_callback(after_backward))
        return output

    def _linear(self, indices, offsets):
        return indices + torch.tensor(self._starts)[features_of(indices, offsets, len(self.dims))]

    def _lines(self, linear):
        found = linear[:, None] == self.lxu_cache_state.view(-1)
        return torch.where(found.any(1), found.int().argmax(1), -1).int()
