"""Scaled dot-product attention, and rotary position embeddings."""

import math

from popart.array import (
    Array,
    arange,
    check,
    concatenate,
    contract,
    exp,
    pad,
    stack,
    take,
    tanh,
    where,
)
from popart.plugin import BOOL, FLOAT64, Output, PopartError, op
from popart_ops.common import at_least, element_type, fitting, inner_op, on_axis, ranked, shaped
from popart_ops.onnx.softmax import softmax_grad


def _by_head(name: str, x: Array, heads: int | None) -> Array:
    """As `[batch, heads, positions, features]`."""
    if ranked(name, x, 3, 4).ndim == 4:
        return x
    if not heads or heads < 0 or x.shape[2] % heads:
        raise PopartError(f"needs a number of heads that divides {name} of {x.type}, got {heads}")
    return x.reshape(x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def _laid_out_like(y: Array, x: Array) -> Array:
    batch, heads, length, features = y.shape
    return y if x.ndim == 4 else y.transpose(0, 2, 1, 3).reshape(batch, length, heads * features)


@inner_op("MaskedSoftmax")
def _masked_softmax(scores: Array) -> Array:
    """Gives zeros for a query that may see no key."""
    peak = scores.max(-1, keepdims=True)
    weights = exp(scores - where(peak == -math.inf, 0, peak))
    total = weights.sum(-1, keepdims=True)
    return weights * where(total == 0, 0, 1 / total)


@_masked_softmax.gradient
def _masked_softmax_grad(dy: Array, y: Output) -> Array:
    return softmax_grad(dy, y, axis=-1)


def _masked(scores: Array, mask: Array) -> Array:
    missing = max(scores.shape[-1] - mask.shape[-1], 0) if mask.ndim else 0
    if mask.dtype == BOOL:
        mask = pad(mask, [(0, missing)]) if missing else mask
        return where(fitting("a mask", mask, scores), scores, -math.inf)
    mask = mask.astype(scores.dtype)
    mask = pad(mask, [(0, missing)], -math.inf) if missing else mask
    return scores + fitting("a mask", mask, scores)


def _cached(name: str, past: Array, new: Array) -> Array:
    length = ranked(name, past, 4).shape[2]
    return concatenate([shaped(name, past, *new.shape[:2], length, new.shape[3]), new], 2)


@op("Attention", settings=("attn_mask",))
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    nonpad_kv_seqlen: Array | None = None,
    *,
    is_causal: bool = False,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> tuple[Array, Array, Array, Array]:
    queries = _by_head("Q", q, q_num_heads)
    keys, values = _by_head("K", k, kv_num_heads), _by_head("V", v, kv_num_heads)
    (batch, heads, length, features), shared = queries.shape, keys.shape[1]
    if not shared or heads % shared:
        raise PopartError(f"needs key heads that divide the {heads} query heads, got {shared}")
    if qk_matmul_output_mode not in range(4):
        raise PopartError(f"needs qk_matmul_output_mode in [0, 3], got {qk_matmul_output_mode}")
    own_place = arange(length)[:, None]
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None or nonpad_kv_seqlen is not None:
            raise PopartError("needs past_key and past_value together, without nonpad_kv_seqlen")
        keys, values = (
            _cached("past_key", past_key, keys),
            _cached("past_value", past_value, values),
        )
        own_place = own_place + past_key.shape[2]
    total = keys.shape[2]

    grouped = queries.reshape(batch, shared, heads // shared, length, features)
    products = contract(grouped, "bhgqf", keys, "bhkf", "bhgqk").reshape(
        batch, heads, length, total
    )
    raw = products * (max(features, 1) ** -0.5 if scale is None else scale)
    capped = tanh(raw / softcap) * softcap if softcap > 0 else raw
    scores = capped if attn_mask is None else _masked(capped, attn_mask)
    if nonpad_kv_seqlen is not None:
        valid = on_axis(shaped("nonpad_kv_seqlen", nonpad_kv_seqlen, batch), 0, 4)
        check((valid >= 0) & (valid <= total), valid, f"needs nonpad_kv_seqlen in [0, {total}]")
        scores, own_place = _masked(scores, arange(total) < valid), own_place + (valid - length)
    ahead = arange(total) - own_place
    if at_least("right_window_size", right_window_size, -1) >= 0 or is_causal:
        scores = _masked(scores, ahead <= (0 if is_causal else right_window_size))
    if at_least("left_window_size", left_window_size, -1) >= 0:
        scores = _masked(scores, ahead >= -left_window_size)

    # No softmax is computed in less than float32.
    doubled = softmax_precision is not None and element_type(softmax_precision) == FLOAT64
    weights = _masked_softmax(scores.astype(FLOAT64) if doubled else scores).astype(q.dtype)
    grouped = weights.reshape(grouped.shape[:-1], total)
    y = contract(grouped, "bhgqk", values, "bhkf", "bhgqf").astype(q.dtype)
    y = _laid_out_like(y.reshape(batch, heads, length, values.shape[3]), q)
    return y, keys, values, (raw, capped, scores, weights)[qk_matmul_output_mode]


@op("RotaryEmbedding", settings=("cos_cache", "sin_cache"))
def rotary_embedding(
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: Array | None = None,
    *,
    interleaved: bool = False,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = _by_head("X", x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if width % 2 or not 0 <= width <= heads.shape[3]:
        raise PopartError(f"needs to rotate an even part of {heads.shape[3]} features, got {width}")
    turned, rest = heads[..., :width], heads[..., width:]
    if interleaved:
        first, second = turned[..., ::2], turned[..., 1::2]
    else:
        first, second = turned[..., : width // 2], turned[..., width // 2 :]

    def angles(name: str, cache: Array) -> Array:
        rows = ranked(name, cache if position_ids is None else take(cache, position_ids), 3)
        return fitting(name, shaped(name, rows, *rows.shape[:2], width // 2)[:, None], first)

    cos, sin = angles("cos_cache", cos_cache), angles("sin_cache", sin_cache)
    parts = [cos * first - sin * second, sin * first + cos * second]
    if interleaved:
        parts = [stack(parts, -1).reshape(turned.shape)]
    return _laid_out_like(concatenate([*parts, rest] if rest.size else parts, -1), x)
