"""A device that is not the CPU, for a machine with no GPU.

Its tensors wrap real values, and run the CPU's kernels. Like CUDA it refuses `.numpy()` and mixed
devices, and some operations make the host wait. It has no sparse tensors.

Importing this takes torch's one slot for a custom device, so do it in a process of its own.
"""

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

from tests.support import fake_streams as streams


class _Module(backend_registration._DummyBackendModule):
    """Stands where `torch.cuda` does."""

    generator = torch.zeros(8, dtype=torch.uint8)

    def get_rng_state(self, device):
        return self.generator.clone()

    def set_rng_state(self, state, device):
        self.generator.copy_(state)

    def manual_seed_all(self, seed):
        self.generator.fill_(seed % 256)


backend_registration._setup_privateuseone_for_python_backend("fake", _Module())
streams.install()
DEVICE = torch.device("fake", 0)

_SIZED_BY_VALUES = {"nonzero", "_unique2", "masked_select", "_local_scalar_dense", "equal"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        with torch.inference_mode(held.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=DEVICE)
        tensor.held = held.detach()
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch(op, *args, **(kwargs or {}))

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def tolist(self):
        return self.cpu().tolist()


def on_device(tree):
    """The same memory, shown as the device's."""
    return pytree.tree_map(lambda t: OnDevice(t) if type(t) is torch.Tensor else t, tree)


def on_host(tree):
    return pytree.tree_map_only(OnDevice, lambda tensor: tensor.held, tree)


def _dispatch(op, *args, **kwargs):
    name = op.overloadpacket.__name__
    tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    if not op.is_view:
        for tensor in tensors:
            if isinstance(tensor, OnDevice):
                writes = op._schema.is_mutable and tensor is args[0]
                streams.note_use(name, tensor.held, writes=writes)
    if name == "copy_":
        return _copy(*args, **kwargs)
    if op.namespace == "c10d":
        raise RuntimeError(f"{op}: no backend for this device")
    target = kwargs.get("device")
    leaves = target is not None and target.type == "cpu"
    mixed = any(tensor.is_cpu and tensor.ndim for tensor in tensors)
    if mixed and op.namespace == "aten" and name not in _INDEXING:
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")
    if _makes_the_host_wait(name, tensors, kwargs) or (leaves and name == "_to_copy"):
        streams.wait(name, [streams.current()])
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    result = op(*on_host(args), **on_host(kwargs))
    if leaves:
        return result
    given = {id(t.held): t for t in tensors if isinstance(t, OnDevice) and op._schema.is_mutable}

    def wrap(held):
        same = given.get(id(held))
        if not op.is_view:
            streams.note_use(name, held, writes=True)
        return same if same is not None and same.shape == held.shape else OnDevice(held)

    return pytree.tree_map_only(torch.Tensor, wrap, result)


def _makes_the_host_wait(name, tensors, kwargs):
    if name in _INDEXING:
        return any(
            index.dtype == torch.bool or (index.is_cpu and index.ndim) for index in tensors[1:]
        )
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _SIZED_BY_VALUES


def _copy(target, source, non_blocking=False):
    host = next((tensor for tensor in (target, source) if tensor.is_cpu), None)
    queued = host is None or (non_blocking and (streams.is_pinned(host) or not host.numel()))
    if not queued:
        streams.wait("copy to host" if target.is_cpu else "copy to device", [streams.current()])
    if queued and target.is_cpu:
        streams.current().copy_later(target, source.held)
    else:
        on_host(target).copy_(on_host(source))
    return target


def _create(op):
    return lambda *args, **kwargs: _dispatch(op, *args, **kwargs)


_aten, _library = torch.ops.aten, torch.library.Library("aten", "IMPL")
for _op in (_aten.empty.memory_format, _aten.empty_strided.default, _aten.arange.default):
    _library.impl(_op, _create(_op), "PrivateUse1")
_library.impl(
    _aten._copy_from.default,
    lambda source, target, non_blocking=False: _dispatch(
        _aten.copy_.default, target, source, non_blocking
    ),
    "PrivateUse1",
)
