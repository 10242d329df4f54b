"""The one entry point for attention."""

from collections.abc import Sequence

import jax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.pallas.mask import KeyValues, TreeMask
from ddtree_jax.pallas.reference import xla_attention

_IMPLEMENTATIONS = {"xla": xla_attention, "prefill": xla_attention}


def resolve_implementation(
    name: str, *, heads: Sequence[tuple[int, int, int]], nodes: int, dtype: jax.typing.DTypeLike
) -> str:
    """Turns a user's choice, `auto` included, into a name that `tree_attention` takes.

    Runs on the host, before compilation. `heads` lists (query heads, KV heads, head size) on
    one device, for the target and then for the drafter.
    """
    if name == "auto":
        return "xla"
    if name != "xla":
        known = ["auto", "xla"]
        raise InputError(f"unknown attention {name!r}; {did_you_mean(name, known)}")
    return name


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
