"""What differs between a CPU and an accelerator, decided once from the mesh."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from ddtree_jax.cpu import product as cpu_kernel
from ddtree_jax.errors import InputError
from ddtree_jax.ops.product import Product, cpu_kernel_product, cpu_xla_product, xla_product


def _never(shape: tuple[int, ...]) -> bool:
    return False


@dataclasses.dataclass(frozen=True)
class Platform:
    """
    Attributes:
        dtype: The default arithmetic.
        product: With a dense matrix.
        reads_bfloat16: Whether `product` reads a bfloat16 matrix of this shape into float32
            arithmetic as it lies, so that loading need not widen it.
        free_tokens: About how many tokens a pass takes before arithmetic, not memory, bounds it.
        chunk_size: The tokens of each prompt that one pass reads.
        prompts_at_once: The most prompts that one pass reads. A CPU pays for every padded token.
        shares_memory: Whether the host reads a device's arrays at no cost.
    """

    dtype: str
    product: Product
    reads_bfloat16: Callable[[tuple[int, ...]], bool]
    free_tokens: int
    chunk_size: int
    prompts_at_once: int
    shares_memory: bool


ACCELERATOR = Platform("bfloat16", xla_product, _never, 200, 512, 64, shares_memory=False)
CPU_MESH = Platform("float32", cpu_xla_product, _never, 4, 32, 1, shares_memory=True)
# XLA cannot split a call of a C++ kernel over devices.
CPU = dataclasses.replace(CPU_MESH, product=cpu_kernel_product, reads_bfloat16=cpu_kernel.suits)


def platform_of(mesh: Mesh) -> Platform:
    if mesh.devices.flat[0].platform != "cpu":
        return ACCELERATOR
    return CPU if mesh.size == 1 else CPU_MESH


def arithmetic_type(dtype: DTypeLike | None, mesh: Mesh) -> np.dtype:
    if dtype is None:
        dtype = platform_of(mesh).dtype
    for known in (np.dtype(jnp.float32), np.dtype(jnp.bfloat16)):
        if dtype in (known.name, known):
            return known
    raise InputError(f"the arithmetic cannot be {dtype}; use float32 or bfloat16")
