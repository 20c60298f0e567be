"""Tells gradients that still wait for their step from those that a step has used.

The first are state: a save may come between two `backward` calls of one accumulated step. The
others are not, though a loop that calls `zero_grad` at its top has them at every save.

No hook tells them apart, because we install none. But `backward` makes a gradient in C++, its
Python object is made when Python first asks for it, and every optimizer's `step` does ask. So a
gradient that has no object yet has not been used. One that has may still be waiting, if the script
has looked at it or has only zeroed it in place. That cannot be seen, and it is not saved.
Saving it anyway would be worse: a loop that saves before its `zero_grad` would use it twice.
"""

import operator
import sys
from collections.abc import Iterable, Mapping
from functools import partial

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# Waiting gradients that only we have asked for, each with its parameter's count of writes then.
_seen_by_us = WeakIdKeyDictionary()
_count_tensor_objects = partial(sys.getrefcount, Tensor)  # Each of them refers to its class.


def waiting_gradients(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those of the parameters that have one, by name."""
    found = {}
    for name, parameter in parameters.items():
        # One call into C, so that no other thread runs between the two counts.
        calls = _count_tensor_objects, partial(getattr, parameter, "grad"), _count_tensor_objects
        before, gradient, after = map(operator.call, calls)
        if gradient is None:
            continue
        if after > before:
            _seen_by_us[gradient] = parameter._version
        if _seen_by_us and _seen_by_us.get(gradient) == parameter._version:
            found[name] = gradient
    return found


def replace_gradients(
    parameters: Mapping[str, Tensor], waiting: Iterable[str], saved: Mapping[str, Tensor]
) -> None:
    """Puts the `saved` ones in the place of those `waiting`. Call it after the values' load."""
    for name in waiting:
        parameters[name].grad = None
    for name, gradient in saved.items():
        parameter = parameters[name]
        parameter.grad = gradient.to(parameter.device)
        _seen_by_us[parameter.grad] = parameter._version
