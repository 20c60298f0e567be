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
    mask = torch.zeros(len(parameter), dtype=torch.bool, device=parameter.device)

    def mark() -> None:
        gradient = parameter.grad
        if _moves_other_rows(optimizer, parameter):
            tracker.compare("their optimizer moves rows that were not looked up")
        elif gradient is not None and not gradient.is_sparse:
            tracker.compare("their gradients are dense")
        elif gradient is not None:
            mask.index_fill_(0, gradient._indices()[0], True)

    def before(*_: Any) -> None:
        tracker.notice_writes()
        mark()

    def after(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mark()  # A closure or another hook may have made the gradient.
        if parameter.grad is None and (kwargs.get("closure") or any(args[1:])):
            tracker.mark()
        tracker.accept_writes()

    if type(optimizer) not in _SPARSE or _moves_other_rows(optimizer, parameter):
        tracker.compare(f"{type(optimizer).__name__} may move rows that were not looked up")
        return
    first = optimizer.register_step_pre_hook(Hook(before))
    second = optimizer.register_step_post_hook(Hook(after))

    def close() -> None:
        first.remove()
        second.remove()

    tracker.follow(mask, close)


def _moves_other_rows(optimizer: Optimizer, parameter: Tensor) -> bool:
    return any(
        (group.get("momentum") or group.get("weight_decay"))
        and any(other is parameter for other in group["params"])
        for group in optimizer.param_groups
    )
