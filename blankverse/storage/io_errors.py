"""The rule that tells a transient I/O failure from a user's mistake.

A transient failure ends a command with status 1, so a scheduler restarts the job. A mistake ends it with status 2,
which is final.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from blankverse.errors import RunError, UserError, first_cause

RETRYABLE_STATUSES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "ABORTED", "UNAUTHENTICATED", "RESOURCE_EXHAUSTED")
"""The prefixes of tensorstore's errors for a network or a disk that may recover."""

# tensorstore can give a failed connection any status. It also reports some device errors as missing data, so only
# ENOENT, ENOTDIR and EISDIR show that a file is really absent.
_TRANSPORT_FAILURE = re.compile(
    r"CURL error|^(DATA_LOSS|NOT_FOUND|OUT_OF_RANGE):.*os_error_code='(?!2'|20'|21')", re.DOTALL
)
_USER_MISTAKES = (FileNotFoundError, PermissionError, ValueError, ImportError)


def is_url(path: str | Path) -> bool:
    return "://" in str(path)


def is_transient(error: BaseException, *, in_bucket: bool = False) -> bool:
    """Return whether the same request may succeed later.

    An error is transient if it, or one of its causes, is a timeout, HTTP 429 or 5xx, or a retryable tensorstore error.
    The bucket clients share no exception type for an outage, so with `in_bucket` every other error is transient too,
    unless its type shows a wrong path, a missing permission, a bad argument or a missing package.
    """
    cause: BaseException | None = error
    while cause is not None:
        status = getattr(getattr(cause, "response", None), "status_code", None) or 0
        if status == 429 or status >= 500 or "Timeout" in type(cause).__name__:
            return True
        if str(cause).startswith(RETRYABLE_STATUSES) or _TRANSPORT_FAILURE.search(str(cause)):
            return True
        cause = cause.__cause__
    return in_bucket and not isinstance(error, _USER_MISTAKES)


@contextlib.contextmanager
def wrap_io_errors(
    verb: str,
    path: str | Path,
    hint: str | None = None,
    *,
    always_transient: bool = False,
    propagate: tuple[type[Exception], ...] = (),
) -> Iterator[None]:
    """Turn an exception in the block into a `RunError` if it is transient, and into a `UserError` otherwise.

    The message is "cannot VERB PATH: CAUSE. HINT". `always_transient` never blames the user, as when a file that is
    already open stops being readable. The types in `propagate` are left to the caller.
    """
    try:
        yield
    except Exception as error:  # The clients and their HTTP libraries share no base class.
        if isinstance(error, (UserError, RunError, *propagate)):
            raise
        suspects = "address, the network and your credentials" if is_url(path) else "path and disk"
        hint = hint or f"Check the {suspects}."
        error_type = RunError if always_transient or is_transient(error, in_bucket=is_url(path)) else UserError
        raise error_type(f"cannot {verb} {path}: {first_cause(error).rstrip('.')}. {hint}") from error
