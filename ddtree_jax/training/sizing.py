"""Estimates the memory that a training step needs, by compiling it without any arrays."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from ddtree_jax.drafters import DrafterConfig
from ddtree_jax.ops.backend import CUDA, arithmetic_type
from ddtree_jax.ops.mesh import DATA, bytes_on_each_device, make_mesh, sharding
from ddtree_jax.progress import log
from ddtree_jax.targets.loading import outline_target
from ddtree_jax.training import setup
from ddtree_jax.training.data.batches import Batch, Vocabulary
from ddtree_jax.training.recipe import Recipe


class Memory(NamedTuple):
    """The bytes that a training step takes on each device.

    Attributes:
        state: The drafter's float32 weights and the optimiser's state.
        temporary: Activations, gradients and gathered weights, as the compiler lays them out.
        available: The device's memory; None on a CPU.
    """

    target: int
    state: int
    batch: int
    temporary: int
    available: int | None

    @property
    def total(self) -> int:
        return self.target + self.state + self.batch + self.temporary


def step_memory(recipe: Recipe, mesh: tuple[int, int] = (1, 1)) -> Memory:
    """Sizes a recipe's step. It downloads the target's config, but no weights.

    Several CPU devices stand in for GPUs, and so compute in bfloat16.
    """
    setup.check_rows(recipe, mesh)
    devices = make_mesh(mesh)
    dtype = arithmetic_type(CUDA.dtype if devices.size > 1 else None, devices)
    target = outline_target(recipe.target, devices, dtype, recipe.target_kind)
    skeleton = setup.drafter_skeleton(target, recipe.drafter, recipe.corpus.thinking)
    optimiser = setup.make_optimiser(recipe.optimiser, recipe.steps)
    state = setup.abstract_state(skeleton, optimiser, devices)
    batch = _abstract_batch(recipe, skeleton.config, devices)
    log.debug("Compiling the step")
    step = setup.compiled_step(target, state, optimiser, setup.make_objective(recipe, target))
    temporary = step.lower(target, state, batch).compile().memory_analysis().temp_size_in_bytes
    available = (devices.local_devices[0].memory_stats() or {}).get("bytes_limit")
    held = map(bytes_on_each_device, (target, state, batch))
    return Memory(next(held), next(held), next(held), temporary, available)


def _abstract_batch(recipe: Recipe, config: DrafterConfig, mesh: Mesh) -> Batch:
    rows, length = recipe.batch.rows * recipe.batch.accumulate, recipe.batch.row_length

    def array(dtype: Any, *shape: int, axis: str | None = DATA) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding(mesh, shape, axis))

    features = vocabulary = None
    if recipe.corpus.cache_features:
        sizes = (len(config.feature_layers) + 1, config.hidden_size)
        features = array(jnp.bfloat16, rows, length, *sizes)
    if (kept := recipe.loss.vocabulary or math.inf) < config.vocab_size:
        size = int(min(kept + recipe.loss.sampled, config.vocab_size))
        vocabulary = Vocabulary(*(array(t, size, axis=None) for t in (jnp.int32, jnp.float32)))
    return Batch(
        tokens=array(jnp.int32, rows, length),
        is_answer=array(bool, rows, length),
        starts=array(jnp.int32, rows, length),
        anchors=array(jnp.int32, rows, recipe.batch.anchors),
        features=features,
        vocabulary=vocabulary,
    )
