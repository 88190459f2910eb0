"""Ops that read or make strings. They run on the host."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from popart.array import Array, broadcast_arrays, host_call, minimum
from popart.plugin import (
    BOOL,
    FLOAT32,
    INT64,
    STRING,
    DType,
    NDArray,
    PopartError,
    Scope,
    Shape,
    TensorType,
    Value,
    op,
)
from popart_ops.common import one_of


def _on_strings(function: Callable[..., Any], shape: Shape, dtype: DType, *xs: Array) -> Array:
    """`function` takes a flat list for each of `xs`, and returns the result's elements."""
    for x in xs:
        if x.dtype != STRING:
            raise PopartError(f"needs strings, got {x.type}")

    def call(*arrays: NDArray) -> NDArray:
        return np.array(function(*(x.ravel().tolist() for x in arrays)), dtype).reshape(shape)

    return host_call(call, xs, [TensorType(shape, dtype)])[0]


@op("StringConcat", since=20)
def string_concat(x: Array, y: Array) -> Array:
    x, y = broadcast_arrays(x, y)
    return _on_strings(lambda *texts: list(map(str.__add__, *texts)), x.shape, STRING, x, y)


@op("RegexFullMatch", since=20)
def regex_full_match(x: Array, *, pattern: str = "") -> Array:
    # ONNX's syntax is RE2's. Where Python would read a pattern differently, it is refused.
    if re.search(r"\[:\^?[a-z]+:\]", pattern):
        raise PopartError(f"needs a pattern without POSIX classes, got {pattern!r}")
    try:
        match = re.compile(pattern, 0 if "(?i" in pattern else re.ASCII).fullmatch
    except re.error as error:
        raise PopartError(f"cannot read the pattern {pattern!r}: {error}") from None
    return _on_strings(lambda texts: [bool(match(each)) for each in texts], x.shape, BOOL, x)


@op("StringSplit", since=20)
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1, scope: Scope) -> list[Value]:
    def words(texts: list[str]) -> list[list[str]]:
        return [text.split(delimiter or None, maxsplit) if text else [] for text in texts]

    def sizes(x: Array) -> list[Array]:
        counts = _on_strings(lambda texts: list(map(len, words(texts))), x.shape, INT64, x)
        return [counts, counts.max() if x.size else counts.sum()]

    counts, most = scope.apply("sizes", sizes, [x], 2)
    width = int(scope.known(most)[0])

    def padded(texts: list[str]) -> list[list[str]]:
        return [each + [""] * (width - len(each)) for each in words(texts)]

    return [
        *scope.apply("words", partial(_on_strings, padded, (*x.shape, width), STRING), [x]),
        counts,
    ]


@op("StringNormalizer", since=10)
def string_normalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: bool = False,
    locale: str = "",
    stopwords: Sequence[str] = (),
    scope: Scope,
) -> list[Value]:
    if not x.shape or x.shape[:-1] not in ((), (1,)):
        raise PopartError(f"needs strings of shape [count] or [1, count], got {x}")
    if locale[:2] in ("tr", "az", "lt"):
        raise PopartError(f"needs a locale with Unicode's default cases, got {locale!r}")
    changes: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
    change = changes[one_of("case_change_action", case_change_action, changes)]
    compared = changes["NONE" if is_case_sensitive else "LOWER"]
    stopped = set(map(compared, stopwords))

    def kept(texts: list[str]) -> list[str]:
        return [change(each) for each in texts if compared(each) not in stopped] or [""]

    count = scope.apply("size", partial(_on_strings, lambda xs: len(kept(xs)), (), INT64), [x])
    shape = (*x.shape[:-1], int(scope.known(*count)[0]))
    return scope.apply("kept", partial(_on_strings, kept, shape, STRING), [x])


@op("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    x: Array,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Array:
    pool: Sequence[Any] = pool_strings if x.dtype == STRING else pool_int64s
    if x.ndim not in (1, 2) or not pool:
        raise PopartError(f"needs a vector or a matrix, and a pool of its type, got {x.type}")
    spans = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool)], strict=True), 1)
    grams = [tuple(pool[i : i + n]) for n, (start, end) in spans for i in range(start, end, n)]
    if len(grams) != len(ngram_indexes) or min(ngram_indexes) < 0:
        raise PopartError(
            f"needs a place for each of {len(grams)} n-grams, got {len(ngram_indexes)}"
        )
    columns = dict(zip(grams, ngram_indexes, strict=True))
    shape = (*x.shape[:-1], max(ngram_indexes) + 1)
    lengths = range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)

    def count(tokens: NDArray) -> NDArray:
        counts = np.zeros(shape, FLOAT32)
        for row, totals in zip(np.atleast_2d(tokens).tolist(), np.atleast_2d(counts), strict=True):
            for n in lengths:
                for step in range(1, 2 if n == 1 else min(max_skip_count, len(row)) + 2):
                    for gram in zip(*(row[i * step :] for i in range(n)), strict=False):
                        if gram in columns:
                            totals[columns[gram]] += 1
        return counts

    (counts,) = host_call(count, [x], [TensorType(shape, FLOAT32)])
    if one_of("mode", mode, ("TF", "IDF", "TFIDF")) == "IDF":
        counts = minimum(counts, 1)
    if mode == "TF" or not weights:
        return counts
    # The weights follow the pool, and not the result.
    scales = np.zeros(shape[-1], FLOAT32)
    scales[list(ngram_indexes)] = weights
    return counts * scales
