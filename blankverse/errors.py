"""The errors that the command line reports as one message, without a traceback, and helpers for their messages."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a config, a file or a command. The message names the mistake and says how to fix it."""


class RunError(Exception):
    """A failure of valid work, such as a diverged run, an incorrect kernel or an export that fails verification."""


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that suggests the choice closest to a misspelled word, or else lists all the choices."""
    choices = sorted(choices)
    nearest = difflib.get_close_matches(word, choices, n=1)
    if nearest:
        return f"Did you mean {prefix}{nearest[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There is nothing to set here."


def refuse_flags(since: str, **flags: object) -> None:
    """Raise `UserError` if any of `flags` is set, so that none is silently ignored. `since` gives the reason."""
    if given := next((name for name, value in flags.items() if value), None):
        raise UserError(f"--{given.replace('_', '-')} has no use here, since {since}. Leave it out.")


def first_cause(error: BaseException) -> str:
    """Return the first line of the innermost error. The outer errors can contain pages of a library's settings."""
    while error.__cause__ is not None:
        error = error.__cause__
    return first_line(error).partition(" [")[0]


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, truncated, or its type if it has no message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
