"""Marks the rows that a torch optimizer updates from a sparse gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from deltastore.trackers.hook import Hook
from deltastore.trackers.tracker import Tracker

# Exact types: a subclass may do anything.
_SPARSE = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)


def track_steps(tracker: Tracker, parameter: Tensor, optimizer: Optimizer) -> None:
    """Hooks the optimizer and not the module, so compiled code and copies need no care."""
    if doubt := _doubt(optimizer, parameter):
        tracker.compare(doubt)
        return

    def before(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tracker.notice_writes()
        gradient = parameter.grad
        if kwargs.get("closure") or any(args[1:]):
            tracker.compare("their optimizer steps with a closure, which may write to them")
        elif doubt := _doubt(optimizer, parameter):
            tracker.compare(doubt)
        elif gradient is not None and not gradient.is_sparse:
            tracker.compare("their gradients are dense")
        elif gradient is not None:
            tracker.mark_on_device(gradient._indices()[0])

    mask = torch.zeros(len(parameter), dtype=torch.bool, device=parameter.device)
    tracker.follow(mask, optimizer.register_step_pre_hook(Hook(before)).remove)
    tracker.on_close(
        optimizer.register_step_post_hook(Hook(lambda *_: tracker.accept_writes())).remove
    )


def _doubt(optimizer: Optimizer, parameter: Tensor) -> str | None:
    if type(optimizer) not in _SPARSE or any(
        (group.get("momentum") or group.get("weight_decay"))
        and any(other is parameter for other in group["params"])
        for group in optimizer.param_groups
    ):
        return f"{type(optimizer).__name__} may move rows that were not looked up"
    # Whatever runs between our two hooks would pass for the optimizer's own work.
    hooks = [
        *optimizer._optimizer_step_pre_hooks.values(),
        *optimizer._optimizer_step_post_hooks.values(),
    ]
    if not all(isinstance(hook, Hook) for hook in hooks):
        return "their optimizer has step hooks, which may write to them"
    return None
