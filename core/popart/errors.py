"""The exception that every failure of the product raises, and help with wording one."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class PopartError(Exception):
    """Says what was needed and what arrived. Users know it as `popart.popart_exception`."""


class UnknownAttribute(PopartError, AttributeError):
    """A failed lookup through `__getattr__`, where `hasattr` and `copy` expect Python's error."""


class PopartWarning(UserWarning):
    """Something that is allowed but is probably not what the user meant."""


@contextmanager
def blame(culprit: object) -> Iterator[None]:
    """Name `culprit` in any error raised inside, a plugin's own Python errors included."""
    try:
        yield
    except PopartError as error:
        raise PopartError(f"{culprit}: {error}") from error.__cause__
    except Exception as error:
        raise PopartError(f"{culprit}: {type(error).__name__}: {error}") from error


def quoted(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def not_found(kind: str, name: str, known: Iterable[str]) -> PopartError:
    """The error for a failed lookup, with the names that come closest."""
    candidates = sorted(known)
    if nearest := difflib.get_close_matches(name, candidates, n=3):
        hint = f"did you mean {quoted(nearest)}?"
    elif not candidates:
        hint = "there are none"
    else:
        hint = f"choose from {quoted(candidates[:12])}" + (", ..." if len(candidates) > 12 else "")
    return PopartError(f"there is no {kind} named {name!r}; {hint}")
