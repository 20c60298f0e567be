"""Checks the releases of TorchRec, FBGEMM and torch, which work only in matching sets."""

import functools
import logging
from importlib import metadata

from deltastore.errors import UnsupportedError
from deltastore.storage import release_of

log = logging.getLogger("deltastore")

_OLDEST = (1, 4)
_TORCH_AHEAD = 5  # TorchRec 1.4 and FBGEMM 1.4 go with torch 2.9, and so on.
_FBGEMM_BUILDS = ("fbgemm-gpu", "fbgemm-gpu-cpu")


class UnusableTorchRecError(UnsupportedError, ImportError):
    """Also an ImportError, for programs in which TorchRec is optional."""


def import_torchrec() -> None:
    """Imports TorchRec for `TrackerStore`, or says what is wrong with the installation."""
    try:
        import torchrec  # noqa: F401
    except Exception as error:  # A wrong FBGEMM raises OSError, AttributeError and more.
        first_line = str(error).strip().partition("\n")[0]
        raise UnusableTorchRecError(
            f"TorchRec cannot be imported ({type(error).__name__}: {first_line[:200]}). {_advice()}"
        ) from error
    check_releases()
    if _release("torchrec") == _OLDEST:
        raise UnusableTorchRecError(
            f"TrackerStore needs the store interface of TorchRec 1.5 or later. {_advice()}"
        )


@functools.cache
def check_releases() -> None:
    """Only warns of a mixed set that imports, since builds from source are numbered freely."""
    torchrec = _release("torchrec")
    if torchrec is None:
        return
    if (0, 0) < torchrec < _OLDEST:
        raise UnusableTorchRecError(f"This TorchRec is older than 1.4. {_advice()}")
    _, torch_minor = _release("torch") or (2, 0)
    releases = {torchrec, *map(_release, _FBGEMM_BUILDS)} - {None}
    if torchrec[0] == 1 and releases != {(1, torch_minor - _TORCH_AHEAD)}:
        log.warning("TorchRec, FBGEMM and torch are not of one set of releases. %s", _advice())


def _advice() -> str:
    versions = {name: _version(name) for name in ("torch", "torchrec", *_FBGEMM_BUILDS)}
    found = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    return f"Installed: {found}. See docs/install.md for the sets that work together."


def _release(name: str) -> tuple[int, int] | None:
    return release_of(_version(name))


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""
