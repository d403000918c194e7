"""A transient failure is a `RunError` (status 1), and a user's mistake is a `UserError` (status 2)."""

import errno
import subprocess
import sys
import types

import pytest

from blankverse.errors import RunError, UserError
from blankverse.storage.io_errors import wrap_io_errors

DISK, BUCKET, HUB = "/data/a.txt", "s3://bucket/a.txt", "team/model"


def caused_by_http(status):
    error = FileNotFoundError("not in the cache")
    error.__cause__ = OSError(f"status {status}")
    error.__cause__.response = types.SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("path", "error", "expected"),
    [
        (DISK, PermissionError(errno.EACCES, "Permission denied"), UserError),
        (DISK, ValueError("PERMISSION_DENIED: Error opening [os_error_code='13']"), UserError),
        (DISK, ValueError("NOT_FOUND: No such file [os_error_code='2']"), UserError),
        (DISK, ValueError("NOT_FOUND: No such device [os_error_code='19']"), RunError),
        (DISK, ValueError("RESOURCE_EXHAUSTED: No space left on device"), RunError),
        (BUCKET, FileNotFoundError("bucket"), UserError),
        (BUCKET, PermissionError("Access Denied"), UserError),
        (BUCKET, ValueError("PERMISSION_DENIED: 403"), UserError),
        (BUCKET, ValueError("UNAVAILABLE: 503"), RunError),
        (BUCKET, ValueError("NOT_FOUND: CURL error"), RunError),
        (BUCKET, OSError(errno.EBUSY, "Please reduce your request rate"), RunError),
        (BUCKET, Exception("Could not connect to the endpoint"), RunError),
        (HUB, caused_by_http(404), UserError),
        (HUB, caused_by_http(429), RunError),
        (HUB, caused_by_http(503), RunError),
        (HUB, TimeoutError(), RunError),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_error_is_the_users_mistake_unless_it_is_transient(path, error, expected):
    with pytest.raises(expected, match=path), wrap_io_errors("read", path):
        raise error
    with pytest.raises(RunError, match=path), wrap_io_errors("read", path, always_transient=True):
        raise error


@pytest.mark.parametrize("error", [UserError("ours"), RunError("ours"), FileNotFoundError("the caller's")])
def test_our_own_errors_and_those_that_the_caller_handles_are_not_wrapped(error):
    with pytest.raises(type(error)) as raised, wrap_io_errors("read", BUCKET, propagate=(FileNotFoundError,)):
        raise error
    assert raised.value is error


def test_whole_files_need_no_slow_import():
    script = "import sys, blankverse.storage.files; print({'jax', 'tensorstore', 'fsspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
