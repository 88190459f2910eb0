"""Local rewrites of the graph, under the names that PopART gives them."""

from popart.plugin import Pattern, defined_in, hookimpl
from popart_patterns import identities, simpler


@hookimpl
def popart_patterns() -> list[Pattern]:
    return defined_in(Pattern, identities, simpler)
