"""Einstein summation, as a series of two-operand contractions."""

import re
from collections import Counter
from itertools import combinations
from math import prod

from popart.array import Array, arange, contract, take
from popart.plugin import PopartError, op

Term = tuple[Array, str]

_SUBSCRIPT = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"{_SUBSCRIPT}(,{_SUBSCRIPT})*(->{_SUBSCRIPT})?")


def _spelled_out(subscript: str, count: int) -> str:
    """Gives the axes of an ellipsis letters that no equation has, lined up from the last."""
    return subscript.replace(
        "...", "".join(chr(ord("\N{GREEK SMALL LETTER ALPHA}") + i) for i in reversed(range(count)))
    )


def _parse(equation: str, operands: tuple[Array, ...]) -> tuple[list[Term], str]:
    compact = equation.replace(" ", "")
    left, arrow, result = compact.partition("->")
    subscripts = left.split(",")
    if not _EQUATION.fullmatch(compact) or len(subscripts) != len(operands):
        raise PopartError(f"needs an equation of {len(operands)} operand(s), got {equation!r}")
    terms, widest = [], 0
    for x, subscript in zip(operands, subscripts, strict=True):
        spare = x.ndim - len(subscript.replace("...", ""))
        terms.append((x, _spelled_out(subscript, spare)))
        if len(terms[-1][1]) != x.ndim:
            raise PopartError(f"needs a letter for each axis of {x.type}, got {subscript!r}")
        widest = max(widest, spare)
    if not arrow:
        once = (each for each, count in Counter(left).items() if count == 1 and each.isalpha())
        result = "..." + "".join(sorted(once))
    letters = _spelled_out(result, widest)
    if len(set(letters)) != len(letters) or not set(result) <= {*left, "."}:
        raise PopartError(f"needs a result of distinct letters from the operands, got {equation!r}")
    return terms, letters


def _sizes(terms: list[Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x, letters in terms:
        for letter, size in zip(letters, x.shape, strict=True):
            known = sizes.get(letter, 1)
            if 1 not in (size, known) and size != known:
                raise PopartError(f"needs one size for the axis {letter!r}, got {known} and {size}")
            sizes[letter] = known if size == 1 else size
    return sizes


def _simplified(x: Array, letters: str, sizes: dict[str, int]) -> Term:
    """Without the axes that only broadcast, and with diagonals taken for repeated letters."""
    kept = [axis for axis, letter in enumerate(letters) if x.shape[axis] == sizes[letter]]
    x, letters = x.reshape(x.shape[axis] for axis in kept), "".join(letters[i] for i in kept)
    for letter in dict.fromkeys(letters):
        if (count := letters.count(letter)) > 1:
            x = x.transpose(sorted(range(x.ndim), key=lambda axis: letters[axis] == letter))
            size, letters = sizes[letter], letters.replace(letter, "") + letter
            diagonal = arange(size) * sum(size**power for power in range(count))
            x = take(x.reshape(x.shape[:-count], size**count), diagonal, -1)
    return x, letters


def _summed(term: Term, needed: str) -> Term:
    x, letters = term
    total = x.sum([axis for axis, letter in enumerate(letters) if letter not in needed])
    return total, "".join(letter for letter in letters if letter in needed)


@op("Einsum")
def einsum(first: Array, *others: Array, equation: str) -> Array:
    terms, result = _parse(equation, (first, *others))
    sizes = _sizes(terms)
    terms = [_simplified(*term, sizes) for term in terms]

    def surviving(pair: tuple[int, int]) -> str:
        needed = result + "".join(term[1] for i, term in enumerate(terms) if i not in pair)
        held = terms[pair[0]][1] + terms[pair[1]][1]
        return "".join(letter for letter in dict.fromkeys(needed) if letter in held)

    while len(terms) > 1:
        pairs = combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: prod(sizes[letter] for letter in surviving(pair)))
        letters, right, left = surviving((i, j)), terms.pop(j), terms.pop(i)
        left, right = _summed(left, letters + right[1]), _summed(right, letters + left[1])
        terms.append((contract(*left, *right, letters), letters))
    y, letters = _summed(terms[0], result)
    return y.transpose(map(letters.index, result))
