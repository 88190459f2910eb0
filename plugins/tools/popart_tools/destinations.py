"""Finds out that a file cannot be written now, and not after hours of training."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from popart.plugin import PopartError
from popart_tools.history import FilePath


def check_destinations(
    paths: Iterable[FilePath | None], sources: Mapping[str, FilePath | None] | None = None
) -> None:
    """`sources` are the files that must survive, by what they are."""
    taken = {Path(path).resolve(): role for role, path in (sources or {}).items() if path}
    for path in map(Path, filter(None, paths)):
        try:
            if path.exists() and not path.is_file():
                raise PopartError(f"cannot write {str(path)!r}: it is a folder or a special file")
            if role := taken.get(path.resolve()):
                raise PopartError(f"cannot write {str(path)!r}: that would overwrite {role}")
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise PopartError(f"cannot write {str(path)!r}: {error.strerror}") from None
        taken[path.resolve()] = "another of this run's results"
