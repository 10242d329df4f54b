"""Products for training in 16 bits.

The usual product returns float32. Its gradient then arrives in float32 too, and the backward
products move twice the bytes at half the speed.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ddtree_jax.layers.head import Head
from ddtree_jax.layers.skeleton import Model, each_part
from ddtree_jax.layers.storage.weight import Dense
from ddtree_jax.ops.product import Product, xla_product


def _rounded_product(x: Array, matrix: Array) -> Array:
    """For a result that is about to be rounded anyway. The compiler drops the two casts."""
    return jnp.einsum("ti,oi->to", x, matrix.astype(x.dtype)).astype(jnp.float32)


@jax.custom_vjp
def _logits_product(x: Array, matrix: Array) -> Array:
    """Logits need float32, and their gradient does not."""
    return xla_product(x, matrix)


def _backward(operands: tuple[Array, Array], slope: Array) -> Any:
    return jax.vjp(_rounded_product, *operands)[1](slope)


_logits_product.defvjp(lambda x, matrix: (xla_product(x, matrix), (x, matrix)), _backward)


def _with_product(model: Model, product: Product) -> Model:
    return each_part(model, Dense, lambda w: w if w.delicate else w.replace(product=product))


def narrowed(model: Model) -> Model:
    return _with_product(model, _rounded_product)


def narrow_head(head: Head) -> Head:
    return _with_product(head, _logits_product)
