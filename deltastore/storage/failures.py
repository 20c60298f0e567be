"""What a filesystem's error means, in words that hold no credential."""

import errno
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from deltastore.errors import StorageError
from deltastore.storage.drivers import install_command

# The last two are ECOMM and EREMOTEIO, which s3fs uses and not every platform names.
_TRANSIENT_ERRNOS = {errno.EIO, errno.EBUSY, errno.EAGAIN, errno.ETIMEDOUT, 70, 121}
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
# S3 gives these the status 400 or 409. They mean an upload that was cut, or that met another.
_TRANSIENT_S3_CODES = {
    *("RequestTimeout", "IncompleteBody", "BadDigest"),
    *("ConditionalRequestConflict", "OperationAborted"),
}
# What each driver raises when it gets no answer, or half of one.
_LOST_CONNECTION = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "azure.core.exceptions": ("ServiceRequestError", "ServiceResponseError", "IncompleteReadError"),
    "botocore.exceptions": ("ConnectionError", "HTTPClientError", "IncompleteReadError"),
    "botocore.parsers": ("ResponseParserError",),
    "gcsfs.retry": ("ChecksumError",),
    "google.auth.exceptions": ("TransportError",),
    "paramiko.ssh_exception": ("SSHException", "NoValidConnectionsError"),
    "requests.exceptions": ("ConnectionError", "Timeout", "ChunkedEncodingError"),
}
_REFUSED_LOGIN = {"paramiko.ssh_exception": ("AuthenticationException", "BadHostKeyException")}
_USER_INFO = re.compile(r"(?<=://)[^/:@\s]*:([^\s]*)@")
_QUERY = re.compile(r"(?<=\w)\?[^\s'\"]*=[^\s'\"]*")
_SECRET_OPTION = re.compile("key|secret|token|pass|credential|connection_string|auth", re.I)


class OutOfSpaceError(StorageError):
    """The disk is full, or a quota is used up."""


class BrokenUploadError(StorageError):
    """A large object was lost on its way. Writing it again from the start may well succeed."""


def without_credentials(text: str) -> str:
    return _QUERY.sub("", _USER_INFO.sub("", text))


def explain(error: Exception, url: str, options: Mapping[str, Any]) -> str:
    """The cause in brackets, and then what to do about it."""
    cause = without_credentials(f"{type(error).__name__}: {error}")
    passwords = _USER_INFO.findall(url)
    for secret in [*_secrets(options), *passwords, *map(unquote, passwords)]:
        # A short one is part of many words by chance, and starring those would only give it away.
        pattern = (
            re.escape(secret) if len(secret) > 7 else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
        )
        cause = re.sub(pattern, "***", cause) if secret else cause
    if is_out_of_space(error):
        advice = "Free some space, as with `deltastore prune`, and try again."
    elif isinstance(error, ImportError):
        advice = f"Run: {install_command(url)}"
    else:
        advice = "Check the URL, its options and its permissions, and try again."
    return f"({cause}). {advice}"


def is_out_of_space(error: Exception) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or status_of(error) == 507


def is_transient(error: Exception) -> bool:
    """Whether the same request may succeed in a moment."""
    if isinstance(error, ConnectionError | TimeoutError | EOFError):
        return True
    if _is_one_of(error, _LOST_CONNECTION):
        return not _is_one_of(error, _REFUSED_LOGIN)
    status = status_of(error)
    if status is not None:
        code = _s3_response(error).get("Error", {}).get("Code")
        return status in _TRANSIENT_STATUSES or code in _TRANSIENT_S3_CODES
    if type(error) is OSError and error.errno is None:
        # That is how paramiko reports a closed socket, and also how gcsfs reports a 403.
        return not str(error).startswith("Forbidden")
    return isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS


def status_of(error: Exception) -> int | None:
    """The HTTP status, from where Azure's client, aiohttp, gcsfs or botocore puts it."""
    candidates = [getattr(error, name, None) for name in ("status_code", "status", "code")]
    candidates.append(_s3_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((each for each in candidates if isinstance(each, int) and 400 <= each < 600), None)


def _s3_response(error: Exception) -> Mapping[str, Any]:
    """s3fs turns botocore's error into an OSError, and keeps it as the cause."""
    response = getattr(error.__cause__ or error, "response", None)
    return response if isinstance(response, Mapping) else {}


def _is_one_of(error: Exception, classes: Mapping[str, Sequence[str]]) -> bool:
    """A module that was never imported cannot have raised anything, so none is imported here."""
    return any(
        isinstance(error, getattr(sys.modules.get(module), name, ()))
        for module, names in classes.items()
        for name in names
    )


def _secrets(options: Mapping[str, Any], secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        hidden = secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, hidden)
        elif hidden and isinstance(value, str):
            yield value
