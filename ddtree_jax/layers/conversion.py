"""Converts a whole model's weights to the formats that the back end multiplies fastest."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.checkpoint import Checkpoint
from ddtree_jax.layers.linear import join
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import Model, each_part
from ddtree_jax.layers.weights.packed import Packed
from ddtree_jax.layers.weights.panels import in_panels
from ddtree_jax.layers.weights.weight import Dense, Weight, self_test_of
from ddtree_jax.ops.backend import Backend
from ddtree_jax.ops.self_tests import passed_result
from ddtree_jax.pallas.matmul.formats import BFLOAT16, INT8

_LEAST_ENTRIES = 2**15  # A model with no larger weight is not worth building the kernels for.


def is_large(model: Any) -> bool:
    return any(math.prod(x.shape[-2:]) >= _LEAST_ENTRIES for x in jax.tree.leaves(model))


def convert(
    skeleton: Model,
    checkpoint: Checkpoint | None,
    dtype: DTypeLike,
    backend: Backend,
    to_int8: bool,
) -> Model:
    """Converts a skeleton's dense weights to int8, and all weights to the C++ kernel's layout.

    It works on the skeleton, so that no more than one weight is ever held in both forms. Without
    `to_int8`, nothing is lost: a weight becomes bfloat16 only if the arithmetic or the stored
    weight is that. With no checkpoint, the stored weights are assumed to be.
    """

    def converted(weight: Weight) -> Weight:
        if not isinstance(weight, Dense):
            return in_panels(weight) if backend.packs_weights else weight
        if to_int8 and not weight.never_quantised:
            return Packed.declare(weight, jnp.int8, backend)
        if not backend.packs_weights:
            return weight
        tensor: Any = weight.values
        is_bfloat16 = checkpoint is None or all(map(checkpoint.is_bfloat16, tensor.stored_names))
        return Packed.declare(weight, jnp.bfloat16 if is_bfloat16 else dtype, backend)

    return _with_operations_of(backend, each_part(skeleton, Weight, converted))


def gains_from_int8(backend: Backend, dtype: DTypeLike) -> bool:
    """Whether a model runs faster with int8 weights. On a GPU this may start the self-tests."""
    kernel = backend.kernel
    if kernel is None or kernel.mesh.size > 1 or dtype != jnp.bfloat16:
        return backend.packs_weights
    if not kernel.needs_self_test:
        return True
    narrow, wide = (passed_result(self_test_of(x.name), kernel.gpu) for x in (INT8, BFLOAT16))
    if not (narrow and narrow["most_tokens"]):
        return False
    return wide is None or bool(narrow["step"] < min(wide["step"], wide["xla_step"]))


def quantise_loaded(model: Model, backend: Backend) -> Model:
    """Quantises a loaded model's weights to int8, wherever the back end's kernel can take that."""

    def for_cpu(weight: Weight) -> Weight:
        is_int8 = any(x.dtype == jnp.int8 for x in jax.tree.leaves(weight))
        return weight if is_int8 else Packed.quantised(weight)

    def for_gpu(dense: Dense) -> Weight:
        fits = dense.kernel and dense.kernel.fits(INT8, dense.shape)
        return Packed.for_gpu_kernel(dense) if fits and not dense.never_quantised else dense

    if backend.kernel is None:
        return _with_operations_of(backend, each_part(model, Weight, for_cpu))
    return each_part(join(model), Dense, for_gpu)


def _with_operations_of(backend: Backend, model: Model) -> Model:
    model = each_part(model, RmsNorm, lambda norm: norm.replace(normalise=backend.normalise))
    return each_part(model, Attention, lambda x: x.replace(split_heads=backend.split_heads))
