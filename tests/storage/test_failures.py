"""Which errors are retried. Each is made by its driver's own code, and no request is sent."""

import errno

import pytest
from botocore.exceptions import ClientError, EndpointConnectionError
from s3fs.errors import translate_boto_error

from deltastore.storage.failures import is_transient

STATUSES = {400: False, 401: False, 403: False, 408: True, 429: True, 502: True, 503: True}


def from_s3(status, code=None):
    code = code or {403: "AccessDenied", 503: "SlowDown"}.get(status, str(status))
    response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(ClientError(response, "PutObject"))


def from_gcs(status):
    retry = pytest.importorskip("gcsfs.retry")
    body = f'{{"error": {{"code": {status}, "message": "no"}}}}'.encode()
    try:
        retry.validate_response(status, body, "bucket/key")
    except Exception as error:
        return error
    raise AssertionError(f"gcsfs accepts {status}")


def from_azure(status):
    error = pytest.importorskip("azure.core.exceptions").HttpResponseError("no")
    error.status_code = status
    return error


@pytest.mark.parametrize("driver", [from_s3, from_gcs, from_azure])
def test_the_status_decides(driver):
    assert {status: is_transient(driver(status)) for status in STATUSES} == STATUSES


def test_a_request_that_was_cut_or_got_no_answer_is_retried():
    azure = pytest.importorskip("azure.core.exceptions")
    assert is_transient(from_s3(400, "BadDigest"))
    assert is_transient(EndpointConnectionError(endpoint_url="nowhere"))
    assert is_transient(azure.ServiceResponseError("cut"))


def test_a_class_name_decides_nothing():
    assert not is_transient(type("ConnectionTimeoutError", (Exception,), {})())
    assert not is_transient(OSError(errno.ENOSPC, "full"))
