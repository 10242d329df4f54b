"""A kernel's first contact with a card: `choice.py` runs this module in a process of its own."""

import functools
import json
import sys
from collections.abc import Sequence

import jax

from ddtree_jax.ops.attention import measure
from ddtree_jax.ops.attention.reference import xla_attention
from ddtree_jax.pallas.launch import run_kernel
from ddtree_jax.pallas.tiling import Sizes


def try_kernel(kernel: str, shapes: Sequence[Sizes], dtype: str) -> dict[str, float]:
    """The worst error on the shapes and, if that is small, both times on the first of them."""
    attend = functools.partial(run_kernel, kernel=kernel)
    error = 0.0
    for shape in shapes:
        # A row that ends inside a key block, and one with no context.
        lengths = [shape.capacity - 29, 0][: shape.rows]
        operands = measure.random_operands(shape, dtype, lengths)
        error = max(error, measure.relative_error(attend(*operands), operands))
    if error > measure.MOST_ERROR:
        return {"error": error}
    operands = measure.random_operands(shapes[0], dtype, [shapes[0].capacity - 29] * shapes[0].rows)
    return {
        "error": error,
        "seconds": measure.seconds_of(attend, operands),
        "xla_seconds": measure.seconds_of(xla_attention, operands),
    }


if __name__ == "__main__":
    device, kernel, shapes, dtype = json.loads(sys.argv[1])
    with jax.default_device(jax.local_devices()[device]):
        print(json.dumps(try_kernel(kernel, [Sizes(*sizes) for sizes in shapes], dtype)))
