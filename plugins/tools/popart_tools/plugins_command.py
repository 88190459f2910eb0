"""`popart plugins`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from itertools import groupby

from popart.plugin import PopartError, quoted, registry
from popart_tools.terminal import as_json, printable, say

_NAMES_SHOWN = 4


def run(arguments: Namespace) -> None:
    statuses = registry.survey()
    if arguments.json:
        say(as_json(list(map(asdict, statuses))))
    width = max((len(each.name) for each in statuses), default=0)
    for kind, group in groupby([] if arguments.json else statuses, lambda each: each.kind):
        say(kind)
        for each in group:
            more = len(each.defines) - _NAMES_SHOWN
            names = ", ".join(each.defines[:_NAMES_SHOWN]) + (f" and {more} more" * (more > 0))
            say(f"  {each.name:{width}}  {each.package} {each.version}  {names}".rstrip())
            for problem in each.problems:
                say(f"    {printable(problem)}")
    if broken := sorted({each.module for each in statuses if each.problems}):
        raise PopartError(f"these plugins have problems: {quoted(broken)}")
