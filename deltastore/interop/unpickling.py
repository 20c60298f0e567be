"""Loads what `torch.save` wrote without running its code, unless the user allows that."""

import contextlib
import pickle
import re
from typing import Any

import numpy as np
import torch

from deltastore.errors import InvalidInputError, UnsupportedError


class Inert:
    """Stands in for an object that is no part of a model, and throws its contents away."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Dtype(Inert):
    def __init__(self, code: str, *arguments: Any) -> None:
        self.code = code


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    """NumPy's own would unpickle `data` if the type is `object`."""
    return np.frombuffer(data, dtype.code)[0] if re.fullmatch(r"[biuf]\d", dtype.code) else Inert()


_NUMPY = ("numpy.core.multiarray", "numpy._core.multiarray")
_INERT = (
    *("argparse.Namespace", "types.SimpleNamespace", "builtins.range", "builtins.frozenset"),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    *(f"pathlib{at}.{kind}Path" for at in ("", "._local") for kind in ("Posix", "Windows")),
    *(f"{module}._reconstruct" for module in _NUMPY),
    "numpy.ndarray",
    "deltastore.lightning.pointer.NeedsDeltaCheckpoint",
)
_STAND_INS: list[Any] = [
    *((Inert, name) for name in _INERT),
    *((_scalar, f"{module}.scalar") for module in _NUMPY),
    (_Dtype, "numpy.dtype"),
]


def load(file: Any, name: str, allow_pickle: bool, mapped: bool = False) -> Any:
    try:
        with (
            contextlib.nullcontext()
            if allow_pickle
            else torch.serialization.safe_globals(_STAND_INS)
        ):
            return torch.load(file, "cpu", weights_only=not allow_pickle, mmap=mapped)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL ([\w.]+)", str(error))
        if found and not allow_pickle:
            raise needs_pickle(name, found[1]) from None
        problem: Exception = error
    except Exception as error:
        problem = error
    reason = f"{type(problem).__name__}: {str(problem).partition('.')[0][:200]}"
    raise InvalidInputError(f"{name} cannot be read as a torch checkpoint ({reason}).")


def needs_pickle(name: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} holds objects such as {what}, whose loading could run any code. If you trust the "
        "file, pass --allow-pickle."
    )
