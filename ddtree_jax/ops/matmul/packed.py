"""Matmuls with a `PackedWeight`: in the C++ kernel if it is in panels, or else in XLA."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.cpu import library
from ddtree_jax.errors import InputError
from ddtree_jax.ops.matmul.fused import FusedOps
from ddtree_jax.ops.matmul.layout import CODINGS, GROUP, LEVELS, PANEL, PackedWeight, describe
from ddtree_jax.ops.matmul.xla import einsum, jvp_where_varying
from ddtree_jax.ops.norm import Norm, normalise_in_xla
from ddtree_jax.ops.same_bits import sum_in_pairs

_LEAST_PEAK = 1e-30  # a floor on a group's maximum, so that a group of zeros has a scale too
_TOKENS_AT_A_TIME = 32  # in XLA, which keeps a sum for each group, token and output


def multiply(
    x: Float[Array, "*tokens inputs"],
    weight: PackedWeight,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    residual: Float[Array, "*tokens outputs"] | None = None,
    dtype: DTypeLike = jnp.float32,
    in_integers: bool = True,
    live: Int[Array, ""] | None = None,
    chosen: Int[Array, " *tokens"] | None = None,
) -> Float[Array, "*tokens outputs"]:
    """`residual + gate(norm(x) @ weight.T)`, summed in float32 and then rounded to `dtype`.

    For an int8 weight, each `GROUP` of a token's inputs is quantised to int8 too. Derivatives
    ignore that quantisation.

    Args:
        gated: Whether to apply SwiGLU: the SiLU of the first half of the outputs, times the second
            half.
        in_integers: False leaves the inputs unquantised where XLA does the work.
        live: If given, only that many leading tokens matter. The others' results may be anything.
        chosen: For a stack of weights, the one that each token takes; with -1, its result may be
            anything. If the last axis of `x`'s tokens has size 1, it is broadcast.
    """
    *tokens, inputs = x.shape
    fits = not weight.stack
    if chosen is not None:
        fits = len(weight.stack) == 1 and x.shape[:-1] in (chosen.shape, (*chosen.shape[:-1], 1))
        tokens, chosen = list(chosen.shape), chosen.ravel().astype(jnp.int32)
    shape = (*tokens, weight.outputs // 2 if gated else weight.outputs)
    if not fits or inputs != weight.inputs or (gated and weight.outputs % 2):
        sizes = (*weight.stack, *weight.shape)
        raise InputError(f"inputs of shape {x.shape} do not suit a weight of {sizes}")
    if residual is not None and residual.shape != shape:
        raise InputError(f"a residual of shape {residual.shape} does not suit a result of {shape}")
    x, residual = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), (x, residual))
    operands = (x, norm, residual, weight, chosen, live)
    return _multiply(gated, jnp.dtype(dtype), in_integers, *operands).reshape(shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _multiply(
    gated: bool,
    dtype: jnp.dtype,
    in_integers: bool,
    x: Array,
    norm: Norm | None,
    residual: Array | None,
    weight: PackedWeight,
    chosen: Array | None,
    live: Array | None,
) -> Array:
    types = {dtype, *(operand.dtype for operand in jax.tree.leaves((x, norm, residual)))}
    if not (weight.in_panels and types <= {*library.FLOATS} and library.is_ready()):
        is_int8 = weight.values.dtype == jnp.int8
        matmul = _integer_matmul if in_integers and is_int8 else _float_matmul
        return _in_xla(matmul, gated, dtype, x, norm, residual, weight, chosen)
    if gated and weight.outputs % (2 * PANEL):  # the halves do not start a panel each
        sums = _in_kernel(False, jnp.float32, x, norm, None, weight, chosen, live)
        return FusedOps(gated=True, residual=residual).finish(sums, dtype)
    return _in_kernel(gated, dtype, x, norm, residual, weight, chosen, live)


@functools.partial(_multiply.defjvp, symbolic_zeros=True)
def _jvp(
    gated: bool,
    dtype: jnp.dtype,
    in_integers: bool,
    primals: tuple[Any, ...],
    tangents: tuple[Any, ...],
) -> tuple[Array, Array]:
    smooth = functools.partial(_in_xla, _float_matmul, gated, dtype)
    _, change = jvp_where_varying(smooth, primals[:-1], tangents[:-1])
    return _multiply(gated, dtype, in_integers, *primals), change


def _in_kernel(
    gated: bool,
    dtype: DTypeLike,
    x: Array,
    norm: Norm | None,
    residual: Array | None,
    weight: PackedWeight,
    chosen: Array | None,
    live: Array | None,
) -> Array:
    _require_layout(weight)
    if norm is not None:
        norm.require_fit(x)
    nothing, groups = jnp.zeros(0, jnp.float32), weight.groups
    norm = norm or Norm(nothing, 0.0)
    group_scales = groups.scales if groups else None
    optional = (weight.scales, group_scales, norm.weight, residual, chosen)
    operands = (x, weight.values, *(nothing if each is None else each for each in optional))
    return library.call(
        "packed",
        (len(x if chosen is None else chosen), weight.outputs // 2 if gated else weight.outputs),
        *operands,
        library.live_operand(live),
        dtype=dtype,
        vmap_method="expand_dims",
        gated=gated,
        coding=np.int32([*CODINGS].index(groups.coding) if groups else 0),
        group_size=np.int32(groups.size if groups else 0),
        **norm.attributes(),
    )


def _require_layout(weight: PackedWeight) -> None:
    """The kernel trusts these shapes, and would read past an array that is smaller."""
    more: dict[str, Any] = {"groups": weight.groups, "has_scales": weight.scales is not None}
    dtype = jnp.uint8 if weight.groups else weight.values.dtype
    given, wanted = (
        [(array.shape, array.dtype) for array in jax.tree.leaves(arrays)]
        for arrays in (weight, describe((*weight.stack, *weight.shape), dtype, **more))
    )
    if given != wanted:
        raise InputError(f"a packed weight of {weight.shape} has arrays of {given}, not {wanted}")


def _in_xla(
    matmul: Callable[[Array, PackedWeight], Array],
    gated: bool,
    dtype: DTypeLike,
    x: Array,
    norm: Norm | None,
    residual: Array | None,
    weight: PackedWeight,
    chosen: Array | None,
) -> Array:
    fused = FusedOps(gated=gated, residual=residual)
    x = x if norm is None else normalise_in_xla(x, norm)
    if chosen is None:
        return fused.finish(matmul(x, weight), dtype)

    def with_its_expert(row: tuple[Array, Array]) -> Array:
        return matmul(row[0][None], jax.tree.map(lambda each: jnp.asarray(each)[row[1]], weight))[0]

    sums = lax.map(jax.checkpoint(with_its_expert), (x.repeat(len(chosen) // len(x), 0), chosen))
    return fused.finish(sums, dtype)


def _behind_barrier(x: Array, weight: PackedWeight) -> tuple[Array, PackedWeight]:
    """The input and the weight in row-major order, behind an optimisation barrier.

    Without the barrier, XLA would dequantise the weight before the decoding loop.
    """
    x, weight = lax.optimization_barrier((x, weight))
    return x, weight.plain()


def _float_matmul(x: Array, weight: PackedWeight) -> Array:
    x, weight = _behind_barrier(x, weight)
    sums = einsum("ti,oi->to", x, weight.values.astype(x.dtype))
    return sums if weight.scales is None else sums * weight.scales


def _integer_matmul(x: Array, weight: PackedWeight) -> Array:
    """The int8 matmul, computed in float32.

    float32 holds a group's sum of integers exactly, and has XLA's fastest matmul.
    """
    x, weight = _behind_barrier(x, weight)

    def grouped(rows: Array) -> Array:
        return jnp.pad(rows, [(0, 0), (0, -weight.inputs % GROUP)]).reshape(len(rows), -1, GROUP)

    def for_token(groups: Float[Array, "groups group"]) -> Float[Array, " outputs"]:
        scales = jnp.maximum(jnp.abs(groups).max(-1, keepdims=True), _LEAST_PEAK) * (1 / LEVELS)
        sums = jnp.einsum("gi,ogi->go", jnp.round(groups / scales), values)
        return sum_in_pairs(sums * scales) * jnp.asarray(weight.scales)

    values, groups = (grouped(rows).astype(jnp.float32) for rows in (weight.values, x))
    if len(x) <= _TOKENS_AT_A_TIME:
        return jax.vmap(for_token)(groups)
    result: Array = lax.map(for_token, groups, batch_size=_TOKENS_AT_A_TIME)
    return result
