"""A stage of gpu_check.py: PyTorch's SDPA and FlexAttention, with the kernels' packing of heads."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gpu_shapes import DTYPE, SHAPES, TINY_SHAPES, emit, first_line, least_bytes

from ddtree_jax.ops.attention import measure
from ddtree_jax.pallas.mask import visible_in_block
from ddtree_jax.pallas.tiling import Sizes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Attend = Callable[[Any, Any, Any], Any]


def sdpa(visible: Any) -> Attend:
    # An additive mask with aligned rows, which SDPA would otherwise build in every call.
    queries, keys = visible.shape
    bias = torch.zeros(queries, keys + -keys % 16, dtype=getattr(torch, DTYPE), device=DEVICE)
    bias = bias[:, :keys].masked_fill_(~visible, -torch.inf)
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=bias)


def flex(visible: Any) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    queries, keys = visible.shape

    def sees(row: Any, head: Any, query: Any, key: Any) -> Any:
        return visible[query.clamp(max=queries - 1), key.clamp(max=keys - 1)]

    torch.compiler.reset()  # Or, after a few shapes, it would stop compiling.
    attend = torch.compile(flex_attention, dynamic=False) if DEVICE == "cuda" else flex_attention
    blocks = create_block_mask(sees, None, None, queries, keys, device=DEVICE)
    return functools.partial(attend, block_mask=blocks)


def seconds_per_call(attend: Attend, query: Any, keys: Any, values: Any) -> float:
    """As `measure.seconds_per_call`. A CUDA graph keeps Python out of the time."""
    layers = measure.layers_to_time(keys.nbytes + values.nbytes)
    caches = [(keys.clone(), values.clone()) for _ in range(layers)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for cache in caches:
            attend(query, *cache)
    return measure.median_seconds(graph.replay, lambda _: torch.cuda.synchronize()) / layers


def try_peer(make: Callable[[Any], Attend], shape: Sizes) -> dict[str, Any]:
    tree = np.asarray(visible_in_block(measure.random_tree_mask(shape._replace(rows=1), [0])))
    dense = np.pad(tree[0, 0], [(0, 0), (shape.capacity, 0)], constant_values=True)
    visible = torch.tensor(np.tile(dense, (shape.heads // shape.kv_heads, 1)), device=DEVICE)
    torch.manual_seed(0)
    query, keys, values = (
        torch.randn(
            shape.rows,
            shape.kv_heads,
            length,
            shape.head_size,
            dtype=getattr(torch, DTYPE),
            device=DEVICE,
        )
        for length in (shape.queries, dense.shape[1], dense.shape[1])
    )
    attend = make(visible)
    output = attend(query, keys, values)[0, 0].float()
    scores = query[0, 0].float() @ keys[0, 0].float().T * shape.head_size**-0.5
    expected = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ values[0, 0].float()
    return {
        "error": ((output - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item(),
        "seconds": seconds_per_call(attend, query, keys, values) if DEVICE == "cuda" else None,
    }


def main() -> None:
    # FlexAttention compiles for seconds at each shape, so it goes last.
    for name, make in (("torch sdpa", sdpa), ("torch flex", flex)):
        for shape in SHAPES if DEVICE == "cuda" else TINY_SHAPES:
            try:
                with torch.no_grad():
                    result = try_peer(make, shape)
            except Exception as refusal:  # A peer may refuse a card or a shape in any way.
                result = {"refused": first_line(refusal)}
            emit("attention", shape, name=name, least_bytes=least_bytes(shape), **result)


if __name__ == "__main__":
    main()
