"""TorchRec, FBGEMM and torch work only in matching releases. This says how to get such a set."""

import functools
import logging
from importlib import metadata

import torch

from deltastore.errors import UnsupportedError
from deltastore.storage.drivers import release_of

log = logging.getLogger("deltastore")

_OLDEST = (1, 4)
_TORCH_AHEAD = 5  # TorchRec 1.4 and FBGEMM 1.4 go with torch 2.9, and so on.
_NEWEST = (1, 9)
_FBGEMM_BUILDS = ("fbgemm-gpu", "fbgemm-gpu-cpu")


class UnusableTorchRecError(UnsupportedError, ImportError):
    """Also an ImportError, for programs in which TorchRec is optional."""


def import_torchrec(*, for_trackers: bool = False) -> None:
    try:
        import torchrec  # noqa: F401
    except Exception as error:  # A wrong FBGEMM raises OSError, AttributeError and more.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise UnusableTorchRecError(
            f"TorchRec cannot be imported ({cause}). {_remedy()}"
        ) from error
    check_releases()
    if for_trackers and _release("torchrec") == _OLDEST:
        raise UnusableTorchRecError(
            f"TrackerStore needs the store interface of TorchRec 1.5 or later. {_remedy((1, 8))}"
        )


@functools.cache
def check_releases() -> None:
    """Only warns of a mixed set that imports, since builds from source are numbered freely."""
    torchrec = _release("torchrec")
    if torchrec is not None and (0, 0) < torchrec < _OLDEST:
        raise UnusableTorchRecError(f"This TorchRec is older than 1.4. {_remedy()}")
    fbgemm = {_release(name) for name in _FBGEMM_BUILDS} - {None}
    if torchrec is not None and torchrec[0] == 1 and fbgemm | {torchrec} != {_suiting_torch()}:
        log.warning("TorchRec, FBGEMM and torch are not of one set of releases. %s", _remedy())


def _remedy(least: tuple[int, int] = _OLDEST) -> str:
    versions = {name: _version(name) for name in ("torch", "torchrec", *_FBGEMM_BUILDS)}
    found = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    wanted = max(least, min(_suiting_torch(), _NEWEST))
    release, pin = "{}.{}.*".format(*wanted), f"'torch==2.{wanted[1] + _TORCH_AHEAD}.*'"
    steps = []
    if builds := [name for name in _FBGEMM_BUILDS if versions[name]]:  # They share their files.
        steps.append(f"pip uninstall -y {' '.join(builds)}")
    if torch.cuda.is_available():
        steps.append(f"pip install {pin} 'fbgemm-gpu=={release}' 'torchrec=={release}'")
    else:
        steps += [
            f"pip install {pin} 'fbgemm-gpu-cpu=={release}' tensordict torchmetrics==1.0.3 "
            "pyre-extensions",
            f"pip install --no-deps 'torchrec=={release}'",
        ]
    return f"Installed: {found}. Run: {' && '.join(steps)}"


def _suiting_torch() -> tuple[int, int]:
    return 1, (_release("torch") or (2, 0))[1] - _TORCH_AHEAD


def _release(name: str) -> tuple[int, int] | None:
    return release_of(_version(name))


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""
