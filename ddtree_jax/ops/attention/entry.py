"""The one entry point for attention."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.ops.attention import cpu_kernel
from ddtree_jax.ops.attention.choice import choose_for_gpu, same_bits_tiling
from ddtree_jax.ops.attention.cudnn import cudnn_attention
from ddtree_jax.ops.attention.mask import KeyValues, TreeMask
from ddtree_jax.ops.attention.xla import xla_attention
from ddtree_jax.ops.self_tests import say_once
from ddtree_jax.pallas.gpus import KERNELS, current_gpu, require_support
from ddtree_jax.pallas.tiling import PAGE_SIZE, Sizes


def resolve_implementation(
    name: str, *, heads: Sequence[tuple[int, int, int]], nodes: int, dtype: jax.typing.DTypeLike
) -> str:
    """Turns a user's choice, `auto` included, into a name that `tree_attention` takes.

    Runs on the host, before compilation. `heads` lists (query heads, KV heads, head size) on
    one device, for the target and then for the drafter.
    """
    known = ["auto", "xla", "cpu", *KERNELS]
    if name not in known:
        raise InputError(f"unknown attention {name!r}; {did_you_mean(name, known)}")
    gpu, head_sizes = current_gpu(), [size for *_, size in heads]
    if not heads:
        return "xla"
    if name == "auto" and gpu:
        name = choose_for_gpu(gpu, heads, nodes, jnp.dtype(dtype).name)
    elif name == "auto":
        name = "cpu" if cpu_kernel.suits(head_sizes, dtype) else "xla"
    if name == "cpu":
        cpu_kernel.require_support(dtype)
    if name in KERNELS:
        require_support(name, gpu, max(head_sizes), dtype)
        if gpu is None:
            say_once(
                f"no NVIDIA GPU: the {name} kernel runs in the Pallas interpreter, which is very "
                "slow"
            )
        # Importing Pallas adds settings to jit's cache key. Left until the first trace, it would
        # make the second call compile everything again.
        importlib.import_module("ddtree_jax.pallas.launch")
    return name


def _kernel_attention(
    kernel: str,
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    sinks: Array | None = None,
    scale: float | None = None,
) -> Array:
    *_, blocks, _, head_size = query.shape
    require_support(kernel, current_gpu(), max(head_size, own.values.shape[-1]), query.dtype)
    if blocks != 1:
        raise InputError(f"attention {kernel!r} takes one block a row, not {blocks}; use 'xla'")
    if mask.pages is not None and context.keys.shape[2] % PAGE_SIZE:
        raise InputError(
            f"attention {kernel!r} cannot read pages of {context.keys.shape[2]} positions; use a "
            f"multiple of {PAGE_SIZE}"
        )
    if others := {x.dtype.name for x in jax.tree.leaves((own, context))} - {query.dtype.name}:
        raise InputError(
            f"attention {kernel!r} got {query.dtype} queries with {others.pop()} keys or values; "
            "cast them to one type"
        )
    # Mosaic GPU is slow to import, and older versions of it lack what the kernels use.
    from ddtree_jax.pallas.launch import run_kernel

    tiling = same_bits_tiling(kernel, Sizes.of(query, context, mask), mask, query.dtype.name)
    return run_kernel(query, own, context, mask, sinks, kernel=kernel, scale=scale, tiling=tiling)


_IMPLEMENTATIONS: dict[str, Callable[..., Array]] = {
    "xla": xla_attention,
    "cpu": cpu_kernel.cpu_attention,
    "cudnn": cudnn_attention,
    **{kernel: functools.partial(_kernel_attention, kernel) for kernel in KERNELS},
}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_derivative(implementation: str, scale: float | None, *operands: Any) -> Array:
    return _IMPLEMENTATIONS[implementation](*operands, scale=scale)


@_with_derivative.defjvp
def _jvp(
    implementation: str, scale: float | None, primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    reference = functools.partial(_row_by_row, functools.partial(xla_attention, scale=scale))
    _, change = jax.jvp(reference, primals, tangents)
    return _with_derivative(implementation, scale, *primals), change


def _row_by_row(
    attend: Callable[..., Array],
    query: Array,
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    *rest: Any,
) -> Array:
    """Runs an implementation that cannot read flat tokens, on a rectangle of rows and nodes."""
    query, own = jax.tree.map(lambda x: mask.spread(x, axis=3), (query, own))
    return mask.pack(attend(query, own, context, mask.replace(flat=None), *rest), axis=3)


def tree_attention(
    query: Float[Array, "rows heads blocks nodes head_size"],
    own: KeyValues,
    context: KeyValues,
    mask: TreeMask,
    *,
    implementation: str = "xla",
    mesh: Mesh | None = None,
    scale: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Float[Array, "rows heads blocks nodes value_size"]:
    """Attends from each block of queries to a range of the context and to the block itself.

    Args:
        query: Head `h` uses KV head `h // (heads // kv_heads)`.
        own: The nodes' keys and values, `[rows, kv_heads, blocks, nodes, head_size]`.
        context: Committed keys and values, `[rows, kv_heads, capacity, head_size]`, or a pool of
            pages if the mask has a page table. In both, values may have another width than keys.
        mask: What each query sees, and the window.
        implementation: `xla`, `cpu`, `sm90`, `sm100`, `sm120`, or `cudnn` for a chunk of a prefill.
            The GPU kernels take one block in each row, and `cpu` refuses values of another width.
            Every derivative is that of `xla`.
        mesh: A mesh of two axes. Each device attends for its own rows (first axis) and heads
            (second). A single KV head is replicated. A pool of pages is sharded as the rows are,
            and a row's pages must lie in its own shard.
        scale: Multiplies the scores; one over the square root of the head size if None.
        sinks: Attention sinks: for each head, one more score in its softmax, which has no value.
    """
    if implementation not in _IMPLEMENTATIONS:
        cure = did_you_mean(implementation, _IMPLEMENTATIONS)
        raise InputError(f"unknown attention {implementation!r}; {cure}")
    if scale is not None and not scale > 0:
        raise InputError(f"the scale of attention cannot be {scale}; use a number above 0")
    is_sharded = mesh is not None and mesh.size > 1
    if mask.flat and (implementation != "cpu" or is_sharded):
        options: dict[str, Any] = {"mesh": mesh, "scale": scale, "sinks": sinks}
        by_row = functools.partial(tree_attention, implementation=implementation, **options)
        return _row_by_row(by_row, query, own, context, mask)
    kv_heads = context.keys.shape[1]
    attend = functools.partial(xla_attention, scale=scale)
    if implementation != "xla":
        attend = functools.partial(_with_derivative, implementation, scale)
    if mesh is None or not is_sharded:
        return attend(query, own, context, mask, sinks)
    row_axis, head_axis = mesh.axis_names
    rows = row_axis if len(query) % mesh.shape[row_axis] == 0 else None
    if mask.pages is not None and rows is not None:
        mask = mask.replace(pages=mask.pages % (len(context.keys) // mesh.shape[row_axis]))
    split = jax.P(rows, head_axis)
    keys = split if kv_heads > 1 else jax.P(rows)
    return jax.shard_map(
        attend,
        mesh=mesh,
        in_specs=(split, keys, keys, jax.P(rows), jax.P(head_axis)),
        out_specs=split,
        check_vma=False,
    )(query, own, context, mask, sinks)
