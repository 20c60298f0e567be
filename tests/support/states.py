"""An oracle that shares no code with deltastore: state as torch and TorchRec report it."""

import copy
import logging

import torch
import torch.distributed as dist


def whole(value):
    """Copies a structure, putting sharded tensors together. All ranks call it."""
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [whole(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return copy.deepcopy(value)
    if type(value).__name__ == "DTensor":
        return value.full_tensor().detach().clone()
    return value.detach().to_dense().cpu().clone()


def assemble(tensors):
    """Whole tensors from a dict of which each rank has some keys, or some shards."""
    pieces = {}
    for key, value in tensors.items():
        if type(value).__name__ == "ShardedTensor":
            local = [(s.metadata.shard_offsets, s.tensor) for s in value.local_shards()]
        elif hasattr(inner := getattr(value, "_local_tensor", None), "local_shards"):
            local = list(zip(inner.local_offsets(), inner.local_shards(), strict=False))
        else:
            value = whole(value)
            local = [([0] * value.ndim, value)]
        local = [(list(at), piece.detach().cpu().clone()) for at, piece in local]
        pieces[key] = (list(value.size()), local)
    everyone = [pieces]
    if dist.is_initialized():
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, pieces)
    result = {}
    for pieces in reversed(everyone):
        for key, (shape, local) in pieces.items():
            for at, piece in local:
                out = result.setdefault(key, torch.zeros(shape, dtype=piece.dtype))
                out[tuple(slice(a, a + n) for a, n in zip(at, piece.shape, strict=True))] = piece
    return result


def assert_same(actual, expected, where="state"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for at, item in enumerate(expected):
            assert_same(actual[at], item, f"{where}[{at}]")
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        bits = [
            t.flatten().clone(memory_format=torch.contiguous_format) for t in (actual, expected)
        ]
        same = not actual.numel() or torch.equal(*(t.view(torch.uint8) for t in bits))
        assert same, f"{where} differs"
    else:
        assert actual == expected, where


def collect_warnings():
    """Like caplog, for a rank's process."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("deltastore").addHandler(handler)
    return messages
