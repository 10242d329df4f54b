"""The matmul kernel: its grid, and its warpgroups' roles.

A matrix is cut into panels of outputs, and a panel into steps along the inputs. A cluster of thread
blocks takes one panel and one tile of tokens, and each block a run of its steps. The last warpgroup
loads, and the two others multiply. The blocks then exchange their sums through L2, and share out
the tokens for the epilogue.
"""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from ddtree_jax.pallas.matmul import (
    epilogue,
    in_registers,
    in_tensor_memory,
    interpreted,
    registers,
)
from ddtree_jax.pallas.matmul.formats import CHUNK, Codes, Format
from ddtree_jax.pallas.matmul.ring import Ring, load_steps
from ddtree_jax.pallas.matmul.tiling import PANEL, WARPGROUPS, Tiling
from ddtree_jax.pallas.pieces import TOKENS, by_token, down
from ddtree_jax.pallas.pipeline import aligned
from ddtree_jax.pallas.tiling import ceil_div

if TYPE_CHECKING:
    from ddtree_jax.ops.matmul.fused import FusedOps

# Each has `multiply`, its `scratch`, and the number of `parts` of the sums that one block writes.
_INSTRUCTIONS: dict[str, Any] = {
    "mma": in_registers,
    "wgmma": in_registers,
    "tcgen05": in_tensor_memory,
}


class Work(NamedTuple):
    """What a thread block's computing warpgroups are to multiply.

    Attributes:
        first, steps: The number of its first step in the panel, and how many it has; perhaps none.
        sums: Where they go, as `[parts, tokens, PANEL]`.
        threads: The module `registers`, or its stand-in in the interpreter.
    """

    ring: Ring
    first: Array
    steps: Array
    sums: Any
    format: Format
    tiling: Tiling
    threads: Any

    @property
    def interpreted(self) -> bool:
        return self.threads is interpreted

    def decoded(self, weights: Codes, step: Array, layout: Any) -> Iterator[tuple[Any, Array]]:
        """Yields runs of a step's inputs, each with its weights in bfloat16."""
        if self.format.decode is None:
            yield pl.ds(0, self.format.step), self.threads.converted(weights.values, layout)
            return
        turn = lax.rem(self.first + step, max(self.format.scale_steps, 1))
        for number, chunk in enumerate(self.threads.decoded(self.format, *weights, turn, layout)):
            yield pl.ds(number * CHUNK, CHUNK), chunk


class _Scratch(NamedTuple):
    ring: Ring
    instructions: Any
    summed: Any  # the barrier on which every warpgroup of the cluster arrives with its sums
    buffers: epilogue.Buffers


def _thread_block(
    x: Any,
    weights: Codes,
    factors: Any,
    chosen: Any,
    fused: "FusedOps",
    results: tuple[Any, Any, Any],
    scratch: _Scratch,
    *,
    format: Format,
    tiling: Tiling,
    overlap: bool,
    threads: Any,
) -> None:
    if overlap:  # The kernel before may still be running, and the next may be made ready.
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()
    tile, panel, split, warpgroup = map(lax.axis_index, ("tile", "panel", "split", "warpgroup"))
    (out, *partial), instructions = results, _INSTRUCTIONS[tiling.instruction]
    sums, squares = jax.tree.map(lambda ref: ref.at[tile, panel], partial)

    first, end = (lax.div(x.shape[1] // format.step * i, tiling.splits) for i in (split, split + 1))
    matrix = 0 if chosen is None else jnp.maximum(chosen[tile], 0)
    steps = end - first if chosen is None else jnp.where(chosen[tile] < 0, 0, end - first)
    # For SwiGLU, a panel is a run of the gate's outputs and the same run of the other half.
    run, half = PANEL // (1 + fused.gated), weights.values.shape[1] // 2
    starts = [panel * run, panel * run + half][: 1 + fused.gated]

    def load() -> None:
        runs = [
            jax.tree.map(lambda w, at=at: w.at[matrix, pl.ds(at, run)], weights) for at in starts
        ]
        tokens = x.at[pl.ds(tile * tiling.tokens, tiling.tokens)]
        totals = load_steps(scratch.ring, tokens, runs, fused.norm, first, steps, format)
        for number, (total, layout) in enumerate(totals):
            threads.store_transposed(
                squares.at[split, pl.ds(number * TOKENS, TOKENS)], total, layout
            )

    def multiply() -> None:
        mine = sums.at[pl.ds(split * instructions.parts(format), instructions.parts(format))]
        work = Work(scratch.ring, first, steps, mine, format, tiling, threads)
        instructions.multiply(work, scratch.instructions)

    def scaled(piece: Array, outputs: Any) -> Array:
        if factors is None:
            return piece * format.gain
        if factors.shape[1] == 1:
            return piece * (factors[matrix, 0] * format.gain)
        return piece * (down(factors.at[matrix, outputs], by_token(epilogue.WIDTH)) * format.gain)

    def finish(chunk: Array) -> None:
        at = pl.ds(pl.multiple_of(chunk * TOKENS, TOKENS), TOKENS)
        tokens = pl.ds(pl.multiple_of(tile * tiling.tokens + chunk * TOKENS, TOKENS), TOKENS)
        parts = (sums.at[:, at], fused.norm and squares.at[:, at])
        epilogue.finish(*parts, scaled, fused, out, scratch.buffers, tokens, starts)

    lax.cond(warpgroup < WARPGROUPS, multiply, load)
    threads.fence_global_memory()
    plgpu.barrier_arrive(scratch.summed)

    @pl.when(warpgroup < WARPGROUPS)
    def _() -> None:
        plgpu.barrier_wait(scratch.summed)
        threads.fence_global_memory()
        live = jnp.minimum(x.shape[0] - tile * tiling.tokens, tiling.tokens)
        mine, stride = warpgroup * tiling.splits + split, WARPGROUPS * tiling.splits
        turns = lax.div(lax.div(live + TOKENS - 1, TOKENS) - mine + stride - 1, stride)
        pl.loop(0, turns)(lambda turn: finish(mine + turn * stride))


def in_decoded_order(x: Float[Array, "tokens inputs"], format: Format, instruction: str) -> Array:
    """Reorders the inputs to match the order in which the weights are decoded.

    A step's inputs are ordered by quarter, word, half and pair. A thread that has a whole output
    decodes them by quarter, word, pair and half. Where four threads have a quarter each, the
    operand is ordered by word, pair, thread and half. XLA fuses this into whatever computes `x`.
    """
    if format.decode is None:
        return x
    order = (2, 3, 5, 4) if instruction == "tcgen05" else (3, 5, 2, 4)
    return x.reshape(len(x), -1, 4, 8, 2, format.pairs).transpose(0, 1, *order).reshape(x.shape)


def kernel_matmul(
    x: Float[Array, "tokens inputs"],
    weights: Codes,
    factors: Float[Array, "matrices #outputs"] | None,
    chosen: Int[Array, " tiles"] | None,
    fused: "FusedOps",
    *,
    dtype: DTypeLike,
    format: Format,
    tiling: Tiling,
    overlap: bool = False,
    interpret: Any = None,
) -> Float[Array, "tokens outputs"]:
    """`x @ weights.T` with the `fused` operations, which must be ones that `Kernel` says it takes.

    Args:
        factors: Scales that multiply the sums.
        chosen: The matrix for each tile of tokens, if there are several. A tile with -1 has sums of
            zero.
        overlap: Whether to start while the kernel before ends (programmatic dependent launch).
        interpret: Takes `plgpu.InterpretGPUParams`.
    """
    tokens, outputs, instructions = (
        len(x),
        weights.values.shape[1],
        _INSTRUCTIONS[tiling.instruction],
    )
    tiles, panels = ceil_div(tokens, tiling.tokens), ceil_div(outputs, PANEL)

    def padded(array: Any, size: int, axis: int) -> Any:
        if array is None:
            return None
        widths = [(0, size - n if i == axis else 0) for i, n in enumerate(array.shape)]
        return jnp.pad(array, widths)

    # What the epilogue reads without TMA must not end inside a piece.
    x = padded(in_decoded_order(x, format, tiling.instruction), aligned(tokens), 0)
    if factors is not None and factors.shape[1] > 1:
        factors = padded(factors, panels * PANEL, 1)
    fused = fused.replace(bias=padded(fused.bias, panels * PANEL, 0))
    # TMA drops the pieces past an array's end, but Mosaic refuses a row that ends inside one.
    width = outputs // (1 + fused.gated)
    shape: tuple[int, ...] = (tokens, width + -width % epilogue.WIDTH)
    fused = fused.replace(residual=padded(fused.residual, shape[1], 1))
    if heads := fused.heads:
        cos, sin = (padded(each, tokens + -tokens % TOKENS, 0) for each in (heads.cos, heads.sin))
        fused = fused.replace(heads=heads.replace(cos=cos, sin=sin))
        shape = (outputs // heads.size, tokens, heads.size)  # as attention reads them

    def partial(parts: int, *sizes: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((tiles, panels, parts, tiling.tokens, *sizes), jnp.float32)

    # The last axis varies fastest, so that thread blocks which read the same weights run together
    # and share them in L2. In a stack few read the same weights, so there it is those that read the
    # same tokens.
    axes = [("panel", panels), ("tile", tiles)]
    grid = dict(axes if chosen is None else axes[::-1])
    scratch = _Scratch(
        Ring.scratch(x, weights, fused.norm, format, tiling, copies=1 + fused.gated),
        instructions.scratch(format, tiling),
        plgpu.ClusterBarrier(collective_axes=("split",), num_arrivals=WARPGROUPS + 1),
        epilogue.Buffers.scratch(fused, dtype),
    )
    settings: dict[str, Any] = {
        "format": format,
        "tiling": tiling,
        "overlap": overlap and interpret is None,
    }
    (out, *_), *_ = plgpu.kernel(
        functools.partial(
            _thread_block, **settings, threads=interpreted if interpret else registers
        ),
        out_type=[
            (
                jax.ShapeDtypeStruct(shape, dtype),
                partial(tiling.splits * instructions.parts(format), PANEL),
                fused.norm and partial(tiling.splits),
            )
        ],
        scratch_types=[scratch],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        cluster=(tiling.splits,),
        cluster_names=("split",),
        num_threads=WARPGROUPS + 1,
        thread_name="warpgroup",
        kernel_name=f"matmul_{format.name.replace('-', '_')}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Warpgroup, reduction_scratch_bytes=16
        ),
        interpret=interpret,
    )(x, weights, factors, chosen, fused)
    return out.swapaxes(0, 1).reshape(tokens, outputs) if heads else out[:, :width]
