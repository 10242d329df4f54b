"""Pieces of 16 tokens by a few channels, on which the kernels do their elementwise work."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

TOKENS = 16


def by_token(width: int) -> Any:
    """The layout in which eight neighbouring threads share a token, and a warp takes four."""
    tiles = ((TOKENS, width), (4, width), (width // 8,))
    return plgpu.Layout.TILED(
        plgpu.Tiling(tiles), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
    )


def in_float32(ref: Any, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def down(ref: Any, layout: Any) -> Array:
    """Loads a vector of channels, and repeats it for each token of a piece."""
    return lax.broadcast_in_dim(in_float32(ref, layout.reduce(0)), (TOKENS, *ref.shape), (1,))
