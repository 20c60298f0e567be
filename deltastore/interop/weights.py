"""Finds a model's `state_dict` among the other things in a checkpoint."""

import itertools
from collections.abc import Mapping, Sequence

from deltastore.errors import InvalidInputError
from deltastore.interop.foreign import Path, Source

_USUAL_NAMES = ("model", "state_dict", "model_state_dict", "module")
_TOP = "."


def find_weights(
    tensors: Mapping[Path, Source], values: Sequence[Path], key: str | None
) -> dict[str, Path]:
    """Maps the model's own keys to entries of the checkpoint. `key` says which dict has them."""
    paths = [path for path in [*tensors, *values] if not _is_optimizer_state(path)]
    with_weights = [
        path
        for path in paths
        if path[-1].endswith("weight") or (path in tensors and len(tensors[path].shape) > 1)
    ]
    candidates = sorted({path[:-1] for path in with_weights or paths})
    if not candidates:
        raise InvalidInputError("The checkpoint holds no tensors of a model.")
    root = _choose(candidates) if key is None else _named(key, paths, candidates)
    if root == () and root in candidates:  # Whatever is nested there lies beside the model.
        paths = [path for path in paths if len(path) == 1]
    inside = [path for path in paths if path[: len(root)] == root]
    names = [".".join(path[len(root) :]).replace("_orig_mod.", "") for path in inside]
    if all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    found = dict(zip(names, inside, strict=True))
    if len(found) < len(inside):
        twice = next(name for name in found if names.count(name) > 1)
        raise InvalidInputError(f"The checkpoint has two entries for {twice!r}. Remove one.")
    return found


def _is_optimizer_state(path: Path) -> bool:
    """That lies under `state`, and then under a parameter's number or name."""
    return any(
        above == "state" and (name.isdecimal() or "." in name or name in ("weight", "bias"))
        for above, name in itertools.pairwise(path[:-1])
    )


def _choose(candidates: Sequence[Path]) -> Path:
    """Of several, the one with a usual name. That of `ema.module` does not count."""
    if len(candidates) == 1:
        return candidates[0]
    shared = len(common_start(*candidates))
    usual = [path for path in candidates if len(path) == shared + 1 and path[-1] in _USUAL_NAMES]
    if len(usual) == 1:
        return usual[0]
    raise InvalidInputError(
        f"Several entries hold weights: {_list(candidates)}. Name one with --key, or name the "
        f"entry above them to import them all. The top level is {_TOP!r}."
    )


def common_start(*paths: Path) -> Path:
    alike = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return tuple(names[0] for names in alike)


def _named(key: str, paths: Sequence[Path], candidates: Sequence[Path]) -> Path:
    for path in paths:
        for depth in range(len(path)):
            if _name(path[:depth]) == key:
                return path[:depth]
    raise InvalidInputError(f"No weights lie under {key!r}. Try --key with {_list(candidates)}.")


def _name(path: Path) -> str:
    return ".".join(path) or _TOP


def _list(paths: Sequence[Path]) -> str:
    return brief([_name(path) for path in paths])


def brief(names: Sequence[str]) -> str:
    return f"{list(names[:6])}" + (f" and {len(names) - 6} more" if len(names) > 6 else "")
