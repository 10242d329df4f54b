"""The one entry point for attention."""

import functools
import importlib
from collections.abc import Callable, Sequence

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.pallas.cards import KERNELS, current_card, interpreted_card, require_support
from ddtree_jax.pallas.mask import KeyValues, TreeMask
from ddtree_jax.pallas.reference import xla_attention
from ddtree_jax.pallas.tiling import Shape, Tiling, choose_tiling


def resolve_implementation(
    name: str, *, heads: Sequence[tuple[int, int, int]], nodes: int, dtype: jax.typing.DTypeLike
) -> str:
    if name == "auto":
        return "xla"
    if name not in ("xla", *KERNELS):
        known = ["auto", "xla", *KERNELS]
        raise InputError(f"unknown attention {name!r}; {did_you_mean(name, known)}")
    return name


# Jitted so that a model's layers share one trace of the kernel.
@functools.partial(jax.jit, static_argnames=("kernel", "tiling", "detect_races"))
def run_kernel(
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    *,
    kernel: str,
    tiling: Tiling | None = None,
    detect_races: bool = False,
) -> Array:
    """Runs a kernel on this device's GPU, or with none in the interpreter.

    Tuning and tests pass a `tiling` of their own. `detect_races` is for the interpreter.
    """
    rows, heads, blocks, nodes, head_size = query.shape
    card = current_card()
    require_support(kernel, card, head_size, query.dtype)
    if blocks != 1:
        raise InputError(f"attention {kernel!r} takes one block a row, not {blocks}; use 'xla'")
    if others := {x.dtype.name for x in jax.tree.leaves((own, context))} - {query.dtype.name}:
        raise InputError(
            f"attention {kernel!r} got {query.dtype} queries with {others.pop()} keys or values; "
            "cast them to one type"
        )

    # Mosaic GPU is slow to import, and older versions of it lack what the kernels use.
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from ddtree_jax.pallas.kernel import kernel_attention

    _, kv_heads, capacity, _ = context.keys.shape
    shape = Shape(rows, heads, kv_heads, nodes, capacity, head_size, mask.window)
    return kernel_attention(
        query,
        own,
        context,
        mask,
        architecture=importlib.import_module(f"ddtree_jax.pallas.{kernel}").ARCHITECTURE,
        tiling=tiling or choose_tiling(kernel, shape, card or interpreted_card(kernel)),
        interpret=None if card else plgpu.InterpretGPUParams(detect_races=detect_races),
    )


_IMPLEMENTATIONS: dict[str, Callable[..., Array]] = {
    "xla": xla_attention,
    "prefill": xla_attention,
    **{kernel: functools.partial(run_kernel, kernel=kernel) for kernel in KERNELS},
}


def tree_attention(
    query: Float[Array, "rows heads blocks nodes head_size"],
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    *,
    implementation: str = "xla",
    mesh: Mesh | None = None,
) -> Float[Array, "rows heads blocks nodes head_size"]:
    """Attends from each block of queries to a range of the context and to the block itself.

    Args:
        query: Head `h` uses KV head `h // (heads // kv_heads)`. Scores are divided by the
            square root of the head size.
        own: The nodes' keys and values, `[rows, kv_heads, blocks, nodes, head_size]`.
        context: Committed keys and values, `[rows, kv_heads, capacity, head_size]`.
        mask: What each query sees.
        implementation: `xla`, or a kernel's name. Only `xla` can be differentiated.
        mesh: Of two axes. Each device attends for its own rows (first axis) and heads (second).
    """
    attend = _IMPLEMENTATIONS[implementation]
    if mesh is None or mesh.size == 1:
        return attend(query, own, context, mask)
    row_axis, head_axis = mesh.axis_names
    rows = row_axis if len(query) % mesh.shape[row_axis] == 0 else None
    split = jax.P(rows, head_axis)
    return jax.shard_map(
        attend,
        mesh=mesh,
        in_specs=(split, split, split, jax.P(rows)),
        out_specs=split,
        check_vma=False,
    )(query, own, context, mask)
