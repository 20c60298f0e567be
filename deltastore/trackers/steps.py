"""Marks the rows that a torch optimizer updates from a sparse gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from deltastore.trackers.hook import Hook
from deltastore.trackers.mask import Mask
from deltastore.trackers.tracker import Tracker

# These change only the rows in the gradient. The types must be exact: a subclass may do anything.
_SPARSE = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)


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
        elif gradient is not None:
            tracker.mark_on_device(gradient._indices()[0])

    def after_step(*_: object) -> None:
        tracker.accept_writes()

    tracker.use_marks(Mask.empty(len(parameter), parameter.device))
    tracker.on_close(optimizer.register_step_pre_hook(Hook(before_step)).remove)
    tracker.on_close(optimizer.register_step_post_hook(Hook(after_step)).remove)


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
