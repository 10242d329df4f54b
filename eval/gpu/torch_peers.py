"""The stage for PyTorch's SDPA and FlexAttention, with the kernels' packing of heads."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from ddtree_jax.ops.attention import measure
from ddtree_jax.pallas.mask import visible_in_block
from ddtree_jax.pallas.tiling import Sizes
from eval.gpu.shapes import DTYPE, SHAPES, TINY_SHAPES, fields_of
from eval.gpu.stage import Record, first_line, the_card

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_LINKS = 32
Attend = Callable[[Any, Any, Any], Any]


def sdpa(visible: Any) -> Attend:
    # An additive mask with aligned rows, which SDPA would otherwise build in every call.
    queries, keys = visible.shape
    bias = torch.zeros(queries, keys + -keys % 16, dtype=getattr(torch, DTYPE), device=DEVICE)
    bias = bias[:, :keys].masked_fill_(~visible, -torch.inf)
    return functools.partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=bias)


def sdpa_by_cudnn(visible: Any) -> Attend:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(sdpa(visible))


def flex(visible: Any) -> Attend:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    queries, keys = visible.shape

    def sees(row: Any, head: Any, query: Any, key: Any) -> Any:
        return visible[query.clamp(max=queries - 1), key.clamp(max=keys - 1)]

    attend = torch.compile(flex_attention, dynamic=False) if DEVICE == "cuda" else flex_attention
    blocks = create_block_mask(sees, None, None, queries, keys, device=DEVICE)
    return functools.partial(attend, block_mask=blocks)


def seconds_per_call(attend: Attend, query: Any, keys: Any, values: Any) -> float:
    """As `measure.stopwatch`. A CUDA graph keeps Python out of the time."""
    layers = measure.layers_to_time(keys.nbytes + values.nbytes)
    caches = [(keys.clone(), values.clone()) for _ in range(layers)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for link in range(_LINKS):
            attend(query, *caches[link % layers])
    return measure.median_seconds(graph.replay, lambda _: torch.cuda.synchronize()) / _LINKS


def _prepare(make: Callable[[Any], Attend], shape: Sizes) -> tuple[Record, Callable[[], float]]:
    tree = np.asarray(visible_in_block(measure.random_tree_mask(shape._replace(rows=1), [0])))
    dense = np.pad(tree[0, 0], [(0, 0), (shape.capacity, 0)], constant_values=True)
    visible = torch.tensor(np.tile(dense, (shape.heads // shape.kv_heads, 1)), device=DEVICE)
    normal = functools.partial(torch.randn, dtype=getattr(torch, DTYPE), device=DEVICE)
    query, keys, values = (
        normal(shape.rows, shape.kv_heads, length, shape.head_size)
        for length in (shape.queries, dense.shape[1], dense.shape[1])
    )
    attend = make(visible)
    output = attend(query, keys, values)[0, 0].float()
    scores = query[0, 0].float() @ keys[0, 0].float().T * shape.head_size**-0.5
    expected = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ values[0, 0].float()
    error = ((output - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    return {"error": error}, functools.partial(seconds_per_call, attend, query, keys, values)


@torch.no_grad()
def measure_one(rehearsal: bool, name: str) -> Iterator[Record]:
    jax.config.update("jax_platforms", "cpu")  # It only makes the masks.
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64  # Or, after a few shapes, it would stop compiling.
    make = {"sdpa": sdpa, "sdpa-cudnn": sdpa_by_cudnn, "flex": flex}[name]
    entrants = []
    for shape in TINY_SHAPES if rehearsal else SHAPES:
        record = {"name": f"torch {name}", **fields_of(shape)}
        try:
            known, stopwatch = _prepare(make, shape)
            entrants.append((record | known, stopwatch))
        except Exception as refusal:  # A peer may refuse a card or a shape in any way.
            yield record | {"refused": first_line(refusal)}
    with the_card():
        for record, stopwatch in entrants:
            yield record | ({} if rehearsal else {"seconds": stopwatch()})
