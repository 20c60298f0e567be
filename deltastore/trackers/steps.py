"""Marks the rows that a torch optimizer updates from a sparse gradient."""

import functools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from deltastore.trackers.hook import ArgumentsHook, Hook
from deltastore.trackers.mask import Mask
from deltastore.trackers.tracker import Tracker

# These change only the rows in the gradient. The types must be exact: a subclass may do anything.
_SPARSE = (torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam)

_PLAIN_WRAPPERS = ("torchrec.optim.keyed", "torchrec.optim.warmup", "torchrec.optim.clipping")

# By a parameter's `id`: its trackers, each with the one optimizer that it knows of.
_tracked: dict[int, weakref.WeakKeyDictionary[Tracker, weakref.ref[Optimizer]]] = {}


class _StepHooks:
    """One pair of hooks for all of an optimizer's tables, so that a step's cost stays linear."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer  # So that no other takes its `id` while this lives.
        self._parameters: dict[Tracker, Tensor] = {}
        self._handles = [
            optimizer.register_step_pre_hook(ArgumentsHook(self._before_step)),
            optimizer.register_step_post_hook(Hook(self._after_step)),
        ]

    @staticmethod
    def of(optimizer: Optimizer) -> "_StepHooks":
        hooks = _hooks.get(id(optimizer))
        if hooks is None or not hooks._parameters:
            hooks = _hooks[id(optimizer)] = _StepHooks(optimizer)
        return hooks

    def add(self, tracker: Tracker, parameter: Tensor) -> None:
        tracker.on_close(partial(self._remove, tracker))
        self._parameters[tracker] = parameter

    def _remove(self, tracker: Tracker) -> None:
        self._parameters.pop(tracker, None)
        for handle in () if self._parameters else self._handles:
            handle.remove()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """`args` start with the optimizer. A closure runs first, and it makes the gradients."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._before_update()
            return None
        before_update = Hook(self._before_update)

        def closure_then_mark() -> Any:
            loss = closure()
            before_update()
            return loss

        return args[:1], {**kwargs, "closure": closure_then_mark}

    def _before_update(self) -> None:
        reason_for = _reasons_to_compare(self._optimizer)
        for tracker, parameter in list(self._parameters.items()):
            tracker.notice_writes()
            reason = reason_for(parameter)
            if reason:
                tracker.use_comparing(reason)
            elif parameter.grad is not None and not parameter.grad.is_sparse:
                tracker.use_comparing("their gradients are dense")
            else:
                _mark_gradient(tracker, parameter)

    def _after_step(self, *_: object) -> None:
        for tracker, parameter in list(self._parameters.items()):
            _mark_gradient(tracker, parameter)  # Again, in case a save came in mid-step.
            tracker.accept_step(writes=int(parameter.grad is not None))


_hooks = weakref.WeakValueDictionary[int, _StepHooks]()  # By the optimizer's `id`.


def _mark_gradient(tracker: Tracker, parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.is_sparse:
        tracker.mark_on_device(parameter.grad._indices()[0])


def track_steps(tracker: Tracker, parameter: Tensor, optimizer: Optimizer) -> None:
    """Hooks the optimizer and not the module, so compiled code and copies need no care."""
    reason = _reasons_to_compare(optimizer)(parameter)
    if reason:
        tracker.use_comparing(reason)
        return
    tracker.use_marks(Mask.empty(len(parameter), parameter.device))
    _StepHooks.of(optimizer).add(tracker, parameter)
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


def _reasons_to_compare(optimizer: Optimizer) -> Callable[[Tensor], str | None]:
    """Looks at the optimizer once, and then answers for any of its parameters."""
    moves_all_rows = {
        id(parameter)
        for group in optimizer.param_groups
        if group.get("momentum") or group.get("weight_decay")
        for parameter in group["params"]
    }
    # Whatever runs between our two hooks would pass for the optimizer's own work.
    hooks = [
        *getattr(optimizer, "_optimizer_step_pre_hooks", {}).values(),
        *getattr(optimizer, "_optimizer_step_post_hooks", {}).values(),
    ]
    has_other_hooks = not all(isinstance(hook, Hook) for hook in hooks)

    def reason_for(parameter: Tensor) -> str | None:
        if type(optimizer) not in _SPARSE or id(parameter) in moves_all_rows:
            return f"{type(optimizer).__name__} may move rows that were not looked up"
        if has_other_hooks:
            return "their optimizer has step hooks, which may write to them"
        return None

    return reason_for
