"""Keeps compiled kernels on disk. Whatever goes wrong with it costs only a recompile."""

from __future__ import annotations

import hashlib
import os
import random
import stat
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import platformdirs

from popart.plugin import PopartError, replacing
from popart_devices.cpu.target import Target

BYTE_LIMIT = 256 << 20
# Listing the folder takes a while, so it happens about once in this many writes.
_WRITES_BETWEEN_TRIMS = 500
_DIGEST_BYTES = 32


@cache
def _generator_digest(target: Target) -> bytes:
    digest = hashlib.sha256(f"{llvmlite.__version__} {target}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


class KernelCache:
    """Entries are keyed by the kernel, the processor, and the versions of LLVM and of this code."""

    def __init__(self, target: Target) -> None:
        self._salt, self._writes = _generator_digest(target), 0
        root = os.environ.get("POPART_CACHE_DIR") or platformdirs.user_cache_dir("open-popart")
        self._folder: Path | None = None
        with suppress(OSError):
            folder = Path(root, "kernels")
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.stat()
            # Its contents get executed, so nobody else may be able to write there.
            if status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                self._folder = folder

    def _key(self, name: str) -> bytes:
        return hashlib.sha256(self._salt + name.encode()).digest()[:16]

    def read(self, name: str) -> bytes | None:
        if self._folder:
            with suppress(OSError):
                path = self._folder / self._key(name).hex()
                entry = path.read_bytes()
                checksum, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
                if checksum == hashlib.sha256(self._key(name) + code).digest():
                    with suppress(OSError):
                        path.touch()
                    return code
        return None

    def write(self, name: str, code: bytes) -> None:
        if self._folder:
            self._writes += 1
            path = self._folder / self._key(name).hex()
            with suppress(PopartError), replacing(path, durable=False) as file:
                file.write(hashlib.sha256(self._key(name) + code).digest() + code)

    def trim(self) -> None:
        """Remove the entries that were used longest ago, until the rest fit the limit."""
        if (
            not self._folder
            or random.SystemRandom().random() * _WRITES_BETWEEN_TRIMS >= self._writes
        ):
            return
        with suppress(OSError):
            entries = [(path.stat(), path) for path in self._folder.iterdir()]
            total = 0
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                total += status.st_blocks * 512
                if total > BYTE_LIMIT:
                    path.unlink(missing_ok=True)
