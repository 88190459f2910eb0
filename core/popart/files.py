"""Atomic writing of files."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from popart.errors import PopartError


@contextmanager
def replacing(path: str | os.PathLike[str], *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete, and otherwise leaves no trace.

    If `path` is a link, the link is replaced: its target may be a blob that a cache shares.
    """
    target = Path(path)
    temporary = target.parent / f".{target.name[:100]}.{secrets.token_hex(6)}.partial"
    try:
        try:
            with temporary.open("xb") as file:
                if target.is_file():
                    shutil.copymode(target, temporary)
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise PopartError(f"cannot write {str(target)!r}: {error.strerror}") from None
