"""Large arrays whose contents do not matter until they are written.

`zeros` and `untouched` take a pytree of shapes with their shardings, and make its arrays in one
program.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import Mesh
from jax.typing import DTypeLike

Shapes = tuple[jax.ShapeDtypeStruct, ...]

_BFLOAT16_MATMUL = re.compile(r"(dot_general|convolution).* -> tensor<\w*bf16>")


def zeros(like: Any) -> Any:
    shapes, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, _zeros(tuple(shapes))())


def untouched(like: Any) -> Any:
    """Uninitialised arrays on CPUs, which take physical memory only as they are written."""
    shapes, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, _allocator(tuple(shapes))())


def options_for_writing(
    dtype: DTypeLike, mesh: Mesh, program: jax.stages.Lowered | None = None
) -> dict[str, str] | None:
    """The compiler options under which a program writes into arrays of `dtype` in place.

    On a CPU, jax 0.10, which is the last for Python 3.11, would otherwise convert a whole bfloat16
    array to float32 and back for each write. A matmul with a bfloat16 result, which only a user's
    code has, cannot be compiled without those conversions.
    """
    is_old_cpu = jax.__version_info__ < (0, 11) and mesh.devices.flat[0].platform == "cpu"
    if not is_old_cpu or dtype != jnp.bfloat16:
        return None
    if program is not None and _BFLOAT16_MATMUL.search(program.as_text()):
        return None
    return {"xla_disable_hlo_passes": "float-normalization-bf16"}


@functools.lru_cache
def _zeros(shapes: Shapes) -> Callable[[], Any]:
    shardings = [x.sharding for x in shapes]
    return jax.jit(lambda: [jnp.zeros(x.shape, x.dtype) for x in shapes], out_shardings=shardings)


@functools.lru_cache
def _allocator(shapes: Shapes) -> Callable[[], Any]:
    # `lax.empty` writes zeros on a CPU. The results of a callback are left as they were allocated.
    parts = [jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype) for x in shapes]
    allocate = buffer_callback(lambda context, results: None, parts)
    mesh, specs = shapes[0].sharding.mesh, [x.sharding.spec for x in shapes]
    on_each = jax.shard_map(allocate, mesh=mesh, in_specs=(), out_specs=specs, check_vma=False)
    return jax.jit(on_each, out_shardings=[x.sharding for x in shapes])
