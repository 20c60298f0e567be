"""What a filesystem's error means, in words that hold no credential."""

import errno
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from deltastore.storage.drivers import install_command

# The last two are ECOMM and EREMOTEIO, which s3fs uses and not every platform names.
_TRANSIENT = {errno.EIO, errno.EBUSY, errno.EAGAIN, errno.ETIMEDOUT, 70, 121}
_USER_INFO = re.compile(r"(?<=://)[^/:@\s]*:([^\s]*)@")
_QUERY = re.compile(r"(?<=\w)\?[^\s'\"]*=[^\s'\"]*")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|connection_string|auth", re.I)


def without_credentials(text: str) -> str:
    return _QUERY.sub("", _USER_INFO.sub("", text))


def explain(error: Exception, url: str, options: Mapping[str, Any]) -> str:
    """The cause in brackets, and then what to do about it."""
    cause = without_credentials(f"{type(error).__name__}: {error}")
    passwords = _USER_INFO.findall(url)
    for secret in [*_secrets(options), *passwords, *map(unquote, passwords)]:
        cause = cause.replace(secret, "***") if secret else cause
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        advice = "Free some space and try again."
    elif isinstance(error, ImportError):
        advice = f"Run: {install_command(url)}"
    else:
        advice = "Check the URL, its options and its permissions, and try again."
    return f"({cause}). {advice}"


def is_transient(error: Exception) -> bool:
    if isinstance(error, ConnectionError | TimeoutError | EOFError):
        return True
    if isinstance(error, OSError):
        return error.errno in _TRANSIENT or (error.errno is None and type(error) is OSError)
    return bool(re.search("Connect|Timeout|Payload|Incomplete|^SSHException", type(error).__name__))


def _secrets(options: Mapping[str, Any], secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        hidden = secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, hidden)
        elif hidden and isinstance(value, str):
            yield value
