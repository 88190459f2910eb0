"""What the commands print."""

from __future__ import annotations

import json
import math
import os
import sys
from typing import Any


def printable(text: str) -> str:
    """Names come from files, so nothing in them may move the cursor or start a new line."""
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def say(message: object) -> None:
    try:
        print("\n".join(map(printable, str(message).split("\n"))), flush=True)
    except BrokenPipeError:
        # A reader that has left, such as `head`, is no reason to lose the work.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def as_json(value: Any) -> str:
    """JSON has no NaN and no infinity, so those become null."""

    def plain(item: Any) -> Any:
        item = item.tolist() if hasattr(item, "tolist") else item
        if isinstance(item, dict):
            return {key: plain(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return list(map(plain, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(plain(value))
