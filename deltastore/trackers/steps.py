"""Marks the rows that a torch optimizer updates from a sparse gradient."""

import functools
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from deltastore.trackers.hook import Hook
from deltastore.trackers.mask import Mask
from deltastore.trackers.tracker import Tracker

# These change only the rows in the gradient. The types must be exact: a subclass may do anything.
_SPARSE = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)

_PLAIN_WRAPPERS = ("torchrec.optim.keyed", "torchrec.optim.warmup", "torchrec.optim.clipping")

# By a parameter's `id`: its trackers, each with the one optimizer that it knows of.
_tracked: dict[int, weakref.WeakKeyDictionary[Tracker, weakref.ref[Optimizer]]] = {}


def track_steps(tracker: Tracker, parameter: Tensor, optimizer: Optimizer) -> None:
    """Hooks the optimizer and not the module, so compiled code and copies need no care."""
    reason = _reason_to_compare(optimizer, parameter)
    if reason:
        tracker.use_comparing(reason)
        return

    def before_step(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tracker.notice_writes()
        gradient, reason = parameter.grad, _reason_to_compare(optimizer, parameter)
        if kwargs.get("closure") or any(args[1:]):
            tracker.use_comparing("their optimizer steps with a closure, which may write to them")
        elif reason:
            tracker.use_comparing(reason)
        elif gradient is not None and not gradient.is_sparse:
            tracker.use_comparing("their gradients are dense")
        else:
            mark_gradient()

    def after_step(*_: object) -> None:
        mark_gradient()  # Again, in case a save has come in the middle of the step.
        tracker.accept_step(writes=int(parameter.grad is not None))

    def mark_gradient() -> None:
        if parameter.grad is not None and parameter.grad.is_sparse:
            tracker.mark_on_device(parameter.grad._indices()[0])

    tracker.use_marks(Mask.empty(len(parameter), parameter.device))
    tracker.on_close(optimizer.register_step_pre_hook(Hook(before_step)).remove)
    tracker.on_close(optimizer.register_step_post_hook(Hook(after_step)).remove)
    _watch_all_optimizers()
    _tracked.setdefault(id(parameter), weakref.WeakKeyDictionary())[tracker] = weakref.ref(
        optimizer
    )
    tracker.on_close(partial(_forget, id(parameter), tracker))


def _forget(key: int, tracker: Tracker) -> None:
    if key in _tracked:
        _tracked[key].pop(tracker, None)
        if not _tracked[key]:
            del _tracked[key]


@functools.cache
def _watch_all_optimizers() -> None:
    register_optimizer_step_pre_hook(Hook(_before_any_step))


def _before_any_step(optimizer: Optimizer, *_: object) -> None:
    """Another optimizer may write in a way that no version counter shows, as fused Adam does."""
    if not _tracked or type(optimizer).__module__.startswith(_PLAIN_WRAPPERS):
        return  # TorchRec's wrappers only call the optimizers inside, which come here themselves.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            for tracker, known in list(_tracked.get(id(parameter), {}).items()):
                if known() is not optimizer:
                    tracker.use_comparing(f"{type(optimizer).__name__} steps them too")


def _reason_to_compare(optimizer: Optimizer, parameter: Tensor) -> str | None:
    moves_all_rows = any(
        (group.get("momentum") or group.get("weight_decay"))
        and any(other is parameter for other in group["params"])
        for group in optimizer.param_groups
    )
    if type(optimizer) not in _SPARSE or moves_all_rows:
        return f"{type(optimizer).__name__} may move rows that were not looked up"
    # Whatever runs between our two hooks would pass for the optimizer's own work.
    hooks = [
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
    ]
    if not all(isinstance(hook, Hook) for hook in hooks):
        return "their optimizer has step hooks, which may write to them"
    return None
