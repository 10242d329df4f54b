"""The entry point of the GPU matmul kernel, which reads any weights and experts in place."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.ops.matmul.fused import FusedOps
from ddtree_jax.ops.mesh import DATA, MODEL, row_groups
from ddtree_jax.pallas import gpus
from ddtree_jax.pallas.matmul.formats import SCALE_BYTES, Codes, Format
from ddtree_jax.pallas.matmul.tiling import PANEL, for_matrix, for_stack

_OUTPUTS_IN_TILE = 8  # of shared memory
_CAPABILITIES = (9, 10, 12)  # with TMA
_OLDEST_JAX = (0, 11, 2)


class Coded(struct.PyTreeNode):
    """A matrix or a stack of them, as the kernel takes it.

    Attributes:
        factors: Scales that multiply the sums: one for each output, or one for them all.
        chosen: For a stack, the matrix of each tile of tokens. A tile with -1 gets zeros.
    """

    format: Format = struct.field(pytree_node=False)
    codes: Codes
    factors: Float[Array, "*stack #outputs"] | None = None
    chosen: Int[Array, " tiles"] | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one matrix, with any padding of its inputs, which is multiplied by zeros."""
        values = self.codes.values
        return values.shape[-2], values.shape[-1] * values.dtype.itemsize * 8 // self.format.bits


@dataclasses.dataclass(frozen=True)
class Kernel:
    """The matmul kernel, on one mesh.

    Attributes:
        split: Which of a matrix's outputs (0) and inputs (1) the model axis splits.
        needs_self_test: False if the GPU is absent, so that a program for it can only be compiled.
        interpreted: Whether the Pallas interpreter stands in for the GPU.
        most_tokens: With more tokens than this, XLA multiplies a single matrix.
        overlap: Whether a launch may start while the kernel before it ends.
    """

    mesh: Mesh
    gpu: gpus.Gpu
    split: int | None = None
    needs_self_test: bool = False
    interpreted: bool = False
    most_tokens: int = 1024
    overlap: bool = True

    def as_measured(self, result: Mapping[str, Any]) -> Self:
        """The kernel with the settings that its self-test found the fastest."""
        settings = {name: result[name] for name in ("most_tokens", "overlap")}
        return dataclasses.replace(self, **settings)

    def along(self, split: int | None) -> Self:
        return dataclasses.replace(self, split=split if self.mesh.shape[MODEL] > 1 else None)

    def fits(self, format: Format, shape: tuple[int, ...]) -> bool:
        """Whether each device's shard of a matrix is made of whole tiles and steps."""
        units = [_OUTPUTS_IN_TILE, format.step]
        if self.split is not None:
            units[self.split] *= self.mesh.shape[MODEL]
        return shape[-2] % units[0] == shape[-1] % units[1] == 0

    def __call__(
        self, x: Float[Array, "*tokens inputs"], weight: Coded, fused: FusedOps, dtype: DTypeLike
    ) -> Float[Array, "*tokens outputs"]:
        """`x @ weight.T` with its `fused` operations, for a weight that `fits` and bfloat16 inputs.

        XLA does those of the operations that the kernel cannot.
        """
        tokens, is_sharded = x.shape[:-1], self.mesh.size > 1
        # Where XLA reorders the inputs anyway, it normalises them in the same launch.
        if is_sharded or weight.format.decode:
            x, fused = fused.start(x), fused.replace(norm=None)
        if is_sharded or not _has_epilogue_for(fused, weight, dtype):
            multiply = self._sharded if is_sharded else self._on_device
            sums = multiply(x.reshape(-1, x.shape[-1]), weight, FusedOps(fused.norm), jnp.float32)
            return fused.finish(sums.reshape(*tokens, -1), dtype)
        flat = self._on_device(x.reshape(-1, x.shape[-1]), weight, fused.by_token(tokens), dtype)
        return flat.reshape(*tokens, -1)

    def _sharded(self, x: Array, weight: Coded, fused: FusedOps, dtype: DTypeLike) -> Array:
        def on_device(x: Array, weight: Coded) -> Array:
            sums = self._on_device(x, weight, fused, dtype)
            return lax.psum(sums, MODEL) if self.split == 1 else sums

        chosen, factors = weight.chosen, weight.factors
        rows = DATA if row_groups(self.mesh, len(x if chosen is None else chosen)) > 1 else None
        outputs, inputs = (MODEL if axis == self.split else None for axis in (0, 1))
        stack = [None] * (chosen is not None)
        by_output = outputs if factors is not None and factors.shape[-1] > 1 else None
        specs: Any = (jax.P(*stack, outputs, inputs), jax.P(*stack, by_output), jax.P(rows))
        sums: Array = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(jax.P(rows, inputs), Coded(weight.format, *specs)),
            out_specs=jax.P(rows, outputs),
            check_vma=False,
        )(_widened(x, weight), weight)
        return sums

    def _on_device(self, x: Array, weight: Coded, fused: FusedOps, dtype: DTypeLike) -> Array:
        from ddtree_jax.pallas.matmul.launch import run_kernel  # Older jax cannot import it.

        format, codes, factors, chosen = weight.format, weight.codes, weight.factors, weight.chosen
        if chosen is None:
            codes, factors = jax.tree.map(lambda array: array[None], (codes, factors))
            tiling = for_matrix(format, len(x), *weight.shape, self.gpu)
        else:
            tiling = for_stack(format, len(x) // len(chosen), self.gpu)
            chosen = jnp.repeat(chosen, len(x) // len(chosen) // tiling.tokens)
        if codes.scales is not None:  # TMA needs aligned rows; `Fp8` sees to that as it loads.
            spare = -codes.scales.shape[-1] % (SCALE_BYTES // codes.scales.dtype.itemsize)
            codes = codes._replace(scales=jnp.pad(codes.scales, [(0, 0), (0, 0), (0, spare)]))
        settings = {"format": format, "tiling": tiling, "overlap": self.overlap}
        operands = (_widened(x, weight), codes, factors, chosen, fused)
        return run_kernel(operands, self.interpreted, dtype=jnp.dtype(dtype), **settings)


def _widened(x: Array, weight: Coded) -> Array:
    return jnp.pad(x, [(0, 0), (0, weight.shape[1] - x.shape[1])])


def _has_epilogue_for(fused: FusedOps, weight: Coded, dtype: DTypeLike) -> bool:
    heads, residual = fused.heads, fused.residual
    return (
        (fused.bias is None or fused.bias.ndim == 1)
        and not (fused.gated and weight.shape[0] % PANEL)
        and (residual is None or residual.dtype == dtype)
        and (heads is None or (heads.size in (64, 128) and heads.cos.shape[-1] in (32, 64)))
    )


def kernel_for(mesh: Mesh) -> Kernel | None:
    """The kernel for a mesh, or None if its devices cannot run it."""
    device = mesh.devices.flat[0]
    with jax.default_device(device):
        gpu = gpus.current_gpu()
    if gpu is None or gpu.major not in _CAPABILITIES or jax.__version_info__ < _OLDEST_JAX:
        return None
    is_present = device in jax.devices()
    return Kernel(mesh, gpu, needs_self_test=is_present, overlap=not is_present)
