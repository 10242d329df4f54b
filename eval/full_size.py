"""Compiles the decode loop for full-size models from shapes alone, on eight simulated devices.

Prints the memory on each device, and exits with 1 if a weight or a cache would be gathered.
"""

import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import tyro
from gpu.models import MODELS, drafter_for

import ddtree_jax as dd
from ddtree_jax.decode.state import State
from ddtree_jax.drafters import Drafter
from ddtree_jax.layers.skeleton import Scope, abstract
from ddtree_jax.ops.mesh import DATA, MODEL, bytes_on_each_device, make_mesh, sharding
from ddtree_jax.targets.families import declare_target
from ddtree_jax.targets.target import Target

# Whatever hands one device the data of another without summing it.
_GATHER = re.compile(r"= (.*?) (?:all-gather|all-to-all|collective-permute)(?:-start)?\(")


class Compiled(NamedTuple):
    """`gathered` has the shapes that arrive on a device, and `held` those of weights and caches."""

    target: int
    drafter: int
    caches: int
    gathered: set[tuple[int, ...]]
    held: set[tuple[int, ...]]

    @property
    def suspects(self) -> set[tuple[int, ...]]:
        """In any order of axes, since the compiler may transpose first."""
        held = {tuple(sorted(n for n in shape if n > 1)) for shape in self.held}
        return {s for s in self.gathered if tuple(sorted(n for n in s if n > 1)) in held}


def abstract_state(target: Target, drafter: Drafter, rows: int, context: int) -> State:
    requests = [dd.Request([1], max_new_tokens=context - 1)] * rows
    norm = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), target.norm)
    hollow = target.replace(embedding=None, layers=(), norm=norm, head=None)
    state = dd.new_state(hollow, None, requests)
    caches = jax.eval_shape(
        lambda: (
            target.empty_cache(rows, state.capacity),
            drafter.empty_cache(rows, state.capacity, target.dtype),
        )
    )

    def placed(arrays: Any, *axes: str) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=sharding(target.mesh, x.shape, *axes)
            ),
            arrays,
        )

    cache, drafted = placed(caches, DATA, MODEL)
    return placed(state).replace(cache=cache, drafter_cache=drafted)


def compile_loop(
    config: dict[str, Any], mesh: tuple[int, int], rows: int, context: int, budget: int
) -> Compiled:
    scope = Scope(make_mesh(mesh))
    skeletons = (declare_target(config, scope), drafter_for(config, scope))
    target, drafter = abstract(skeletons, scope.mesh, jnp.bfloat16)
    state = abstract_state(target, drafter, rows, context)
    loop = jax.jit(dd.run, donate_argnames="state")
    text = loop.lower(target, drafter, state, dd.BestFirst(budget)).compile().as_text()
    gathered = {
        tuple(map(int, sizes.split(",")))
        for result in _GATHER.findall(text)
        for sizes in re.findall(r"\[([\d,]+)\]", result)
    }
    caches = (state.cache, state.drafter_cache)
    held = set()
    for x in jax.tree.leaves((target, drafter, caches)):
        # Gathered over one axis of the mesh, or over both.
        part = x.sharding.shard_shape(x.shape)
        held |= {x.shape, part, (part[0], *x.shape[1:]), (x.shape[0], *part[1:])}
    return Compiled(*map(bytes_on_each_device, (target, drafter, caches)), gathered, held)


def main(
    models: tuple[str, ...] = tuple(MODELS),
    mesh: tuple[int, int] = (1, 8),
    rows: int = 6,
    context: int = 32_768,
    budget: int = 62,
) -> None:
    """The odd defaults keep an activation from having a weight's shape by chance."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", math.prod(mesh))
    print("| model | target | drafter | caches | gathered |\n|---|--:|--:|--:|---|")
    suspects = set()
    for name in models:
        compiled = compile_loop(MODELS[name], mesh, rows, context, budget)
        sizes = " | ".join(f"{size / 2**30:.2f}" for size in compiled[:3])
        print(
            f"| {name} | {sizes} | {', '.join(map(str, sorted(compiled.gathered)))} |", flush=True
        )
        suspects |= compiled.suspects
    if suspects:
        raise SystemExit(f"gathered in the shape of a weight or a cache: {sorted(suspects)}")


if __name__ == "__main__":
    tyro.cli(main)
