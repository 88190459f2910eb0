"""PopART's loggers, over the standard library's logger `popart`."""

from __future__ import annotations

import logging
import os
import sys

from popart.errors import not_found

_LEVELS = {"TRACE": 5, "DEBUG": 10, "INFO": 20, "WARN": 30, "ERROR": 40, "CRITICAL": 50, "OFF": 60}
_LEVELS |= {"WARNING": _LEVELS["WARN"], "ERR": _LEVELS["ERROR"]}


class _StandardError(logging.Handler):
    """Follows `sys.stderr` wherever it is redirected."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{record.name} {record.levelname}: {record.getMessage()}", file=sys.stderr)


logging.getLogger("popart").addHandler(_StandardError())
logging.getLogger("popart").propagate = False


class Logger:
    def __init__(self, name: str = "all") -> None:
        self._logger = logger = logging.getLogger("popart" if name == "all" else f"popart.{name}")
        self.debug, self.info, self.warn = logger.debug, logger.info, logger.warning
        self.error, self.critical = logger.error, logger.critical

    def setLevel(self, level: str) -> None:
        if level.upper() not in _LEVELS:
            raise not_found("log level", level, _LEVELS)
        self._logger.setLevel(_LEVELS[level.upper()])


getLogger = Logger


def initializePoplarDebugInfo(filename: str, format: str = "cbor") -> None:
    Logger().warn("%r is not written: there is no Poplar to give debug information", filename)


def closePoplarDebugInfo() -> None:
    """There is nothing to close."""


if level := os.environ.get("POPART_LOG_LEVEL"):
    Logger().setLevel(level)
