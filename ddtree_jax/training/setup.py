"""From a recipe to a first drafter, an optimiser and an objective."""

import dataclasses
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from ddtree_jax.errors import InputError
from ddtree_jax.models import speculators, weights
from ddtree_jax.models.config import FULL
from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.drafter_config import (
    DFLASH2,
    DFlash2Config,
    DrafterConfig,
    check_pair,
    default_feature_layers,
    parse_drafter_config,
)
from ddtree_jax.models.loading import load_drafter, read_drafter_config
from ddtree_jax.models.mesh import sharding, spread
from ddtree_jax.models.target import Target
from ddtree_jax.training.batches import Batch
from ddtree_jax.training.losses import Decayed, DPace
from ddtree_jax.training.recipe import DrafterRecipe, OptimiserRecipe, Recipe
from ddtree_jax.training.step import Objective, TrainState, scale_inputs, train_step, with_features

_FEATURE_LAYERS = 5
_ROPE_BASE = 1e6
# A shortlist is a sixth of the vocabulary, and must cover this much of the corpus.
_SHORTLIST_SHARE, _SHORTLIST_COVERAGE = 6, 0.95


def check_rows(recipe: Recipe, mesh: tuple[int, int]) -> None:
    if recipe.batch.rows % max(mesh[0], 1):
        raise InputError(
            f"a data axis of {mesh[0]} does not divide batch.rows = {recipe.batch.rows}; change one"
        )


def drafter_config(target: Target, recipe: DrafterRecipe, thinking: bool = False) -> DrafterConfig:
    stack = target.config
    if recipe.start_from is not None:
        raw: dict[str, Any] = json.loads(read_drafter_config(recipe.start_from).text)
    else:
        layers = recipe.feature_layers or default_feature_layers(stack.depth, _FEATURE_LAYERS)
        mask_id = stack.vocab_size - 1 if recipe.mask_token_id is None else recipe.mask_token_id
        raw = {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "vocab_size": stack.vocab_size,
            "hidden_size": stack.hidden_size,
            "intermediate_size": recipe.mlp_size or stack.mlp_size or 3 * stack.hidden_size,
            "num_attention_heads": recipe.heads or stack.heads,
            "num_key_value_heads": recipe.kv_heads or stack.kv_heads,
            "head_dim": recipe.head_size or stack.head_size,
            "num_hidden_layers": recipe.layers,
            "num_target_layers": stack.depth,
            "layer_types": [FULL] * recipe.layers,
            "hidden_act": "silu",
            "attention_bias": False,
            "rms_norm_eps": 1e-6,
            "rope_theta": _ROPE_BASE,
            "max_position_embeddings": stack.context_length,
            "block_size": recipe.block_size,
            "dflash_config": {"mask_token_id": mask_id, "target_layer_ids": list(layers)},
        }
        if recipe.kind == "dflash2":
            if recipe.vocabulary:
                raise InputError(
                    "no format holds a DFlash2 drafter with drafter.vocabulary; drop one"
                )
            sizes = (recipe.conv_group_size, recipe.selector_rank, recipe.selector_top_k)
            raw["architectures"] = [DFLASH2]
            raw["dflash_config"] |= DFlash2Config(2, *sizes)._asdict()
        elif recipe.vocabulary and recipe.vocabulary < stack.vocab_size:
            raw = speculators.from_z_lab(raw, recipe.vocabulary, target.name)
    config = parse_drafter_config(raw | {"ddtree": {"thinking": thinking}}, "the recipe's drafter")
    check_pair(config, stack)
    skeleton = Drafter.declare(config, weights.Scope(target.mesh))
    if skeleton.attentions[0].kv_heads != config.stack.kv_heads:
        raise InputError(
            f"the model axis is larger than the drafter's {config.stack.kv_heads} KV heads, whose "
            "copies would drift apart in training; raise drafter.kv_heads, or use the data axis"
        )
    return config


def new_drafter(target: Target, seed: int = 0, **sizes: Any) -> Drafter:
    """A drafter of random weights. `sizes` are the keys of a recipe's `[drafter]` section."""
    return random_drafter(target, drafter_config(target, DrafterRecipe(**sizes)), seed)


def random_drafter(
    target: Target, config: DrafterConfig, seed: int, counts: np.ndarray | None = None
) -> Drafter:
    """A reduced vocabulary holds the tokens with the greatest `counts`, or else the first ones."""
    skeleton = Drafter.declare(config, weights.Scope(target.mesh))
    drafter = weights.initialise(skeleton, seed, target.mesh, target.dtype)
    if drafter.head is None:
        return drafter
    size = config.draft_vocab_size
    return drafter.restricted(
        target, range(size) if counts is None else most_frequent(counts, size)
    )


def most_frequent(counts: np.ndarray, size: int) -> list[int]:
    return sorted(np.argsort(-counts, kind="stable")[:size].tolist())


def with_shortlist(config: DrafterConfig, counts: np.ndarray) -> DrafterConfig:
    """Names the corpus's frequent tokens, if a head over only those is much cheaper."""
    size = len(counts) // _SHORTLIST_SHARE
    covered = np.sort(counts)[::-1][:size].sum() / counts.sum()
    if config.reduced or covered < _SHORTLIST_COVERAGE:
        return config
    shortlist = tuple(most_frequent(counts, min(size, int(np.count_nonzero(counts)))))
    return dataclasses.replace(config, shortlist=shortlist)


def make_optimiser(recipe: OptimiserRecipe, steps: int) -> optax.GradientTransformation:
    warmup, peak = int(recipe.warmup * steps), recipe.learning_rate
    rate = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps)

    def is_matrix(drafter: Drafter) -> Any:
        return jax.tree.map(lambda x: x.ndim == 2, drafter)

    if recipe.name == "muon":
        # Scaled to AdamW's update size, so that one learning rate means the same for both.
        rule = optax.contrib.muon(rate, weight_decay=recipe.weight_decay, consistent_rms=0.2)
    else:
        rule = optax.adamw(rate, b2=0.95, weight_decay=recipe.weight_decay, mask=is_matrix)
    return optax.chain(optax.clip_by_global_norm(recipe.clip), rule)


def make_objective(recipe: Recipe, target: Target) -> Objective:
    distil = recipe.loss.labels == "distribution"
    return Objective(
        loss=DPace(distil)
        if recipe.loss.weights == "d-pace"
        else Decayed(recipe.loss.gamma, distil),
        temperature=recipe.loss.temperature,
        dtype=recipe.optimiser.dtype or target.dtype.name,
        accumulate=recipe.batch.accumulate,
        rematerialise=recipe.optimiser.rematerialise,
    )


def _feature_scale(target: Target, drafter: Drafter, batch: Batch) -> jax.Array:
    """Each feature channel's root mean square over the batch's answers.

    Prompts are left out, since a first token's features are far larger than any other's.
    """
    features = with_features(target, drafter, batch).features
    assert features is not None
    squares = jnp.square(features[:, :, :-1].astype(jnp.float32))
    usable = batch.is_answer[..., None, None] & jnp.isfinite(squares)
    scale = jnp.sqrt(jnp.nan_to_num(squares.mean((0, 1), where=usable)))
    return jnp.maximum(scale, 0.1 * scale.mean(-1, keepdims=True) + 1e-6).ravel()


def abstract_state(
    config: DrafterConfig, optimiser: optax.GradientTransformation, mesh: Mesh
) -> TrainState:
    """Shapes and placements. Each matrix, and its optimiser state, is split over all devices."""
    drafter = weights.abstract(Drafter.declare(config, weights.Scope(mesh)), mesh, jnp.float32)
    state: TrainState = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=spread(mesh, x.shape)),
        jax.eval_shape(lambda drafter: TrainState.create(drafter, optimiser), drafter),
    )
    return state


def first_state(
    target: Target,
    config: DrafterConfig,
    recipe: Recipe,
    optimiser: optax.GradientTransformation,
    batch: Batch,
    counts: np.ndarray,
) -> TrainState:
    start_from = recipe.drafter.start_from
    if start_from is None:
        drafter = random_drafter(target, config, recipe.seed, counts)
    else:
        drafter = load_drafter(start_from, target).replace(config=config, embedding=None)
        # Whole tables of its own are copies of the target's, which a checkpoint need not hold.
        drafter = drafter if config.reduced else drafter.replace(head=None)

    def create(target: Target, drafter: Drafter, batch: Batch) -> TrainState:
        scale = _feature_scale(target, drafter, batch)
        # Random weights are meant for scaled features, and trained ones for the real features.
        start = scale_inputs(drafter, 1 / scale) if start_from is None else drafter
        return TrainState.create(start, optimiser, scale)

    shardings = shardings_of(abstract_state(config, optimiser, target.mesh))
    state: TrainState = jax.jit(create, out_shardings=shardings)(target, drafter, batch)
    return state


def compiled_step(
    target: Target,
    abstract: TrainState,
    optimiser: optax.GradientTransformation,
    objective: Objective,
) -> Any:
    """`train_step` as a function of the target, the state and the batch."""
    return jax.jit(
        functools.partial(train_step, optimiser=optimiser, objective=objective),
        donate_argnums=1,
        out_shardings=(shardings_of(abstract), sharding(target.mesh, ())),
    )


def shardings_of(abstract: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, abstract)
