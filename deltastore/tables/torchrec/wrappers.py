"""TorchRec's wrappers around a model and around optimizers."""

from typing import Any

MODEL_WRAPPERS = {"DistributedModelParallel": "_dmp_wrapped_module"}
"""Each wrapper's class, and the attribute that has the module inside."""


def warmup_state(wrapper: Any) -> Any:
    """`WarmupOptimizer` keeps its counter as the state of a parameter of its own making."""
    return wrapper.state.get(getattr(wrapper, "_warmup_param", None))


def set_warmup_state(wrapper: Any, state: Any) -> None:
    if state is not None:
        wrapper.state[wrapper._warmup_param] = state
    elif hasattr(wrapper, "_warmup_param"):
        wrapper.state.pop(wrapper._warmup_param, None)
