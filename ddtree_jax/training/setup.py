"""Makes the initial drafter, the optimiser, the objective and the jitted step from a recipe."""

import dataclasses
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.config import Metadata, Settings
from ddtree_jax.drafters.kinds import (
    KINDS,
    Kind,
    built_in_base,
    config_json,
    declare,
    kind_named,
    parse_config,
    read_settings,
)
from ddtree_jax.drafters.loading import load_drafter, needs_a_kind, read_config
from ddtree_jax.drafters.tree_choice import SHORTLIST_SHARE
from ddtree_jax.errors import InputError
from ddtree_jax.files.code import load_named
from ddtree_jax.layers.config import reading
from ddtree_jax.layers.skeleton import Scope, Selection, abstract, initialise
from ddtree_jax.ops.mesh import sharding, spread
from ddtree_jax.progress import log
from ddtree_jax.settings import defaults
from ddtree_jax.targets.target import Target
from ddtree_jax.training.data.batches import Batch
from ddtree_jax.training.recipe import LossRecipe, OptimiserRecipe, Recipe
from ddtree_jax.training.scoring.losses import Decayed, DPace, Loss, MostlyL1
from ddtree_jax.training.step import Objective, TrainState, train_step, with_features

_SHORTLIST_COVERAGE = 0.95  # A shortlist must cover this much of the corpus.
# The drafter's context window is this quantile of the documents' lengths. The few longer documents
# are too rare to teach it such distances.
_WINDOW_QUANTILE = 0.99

SIZE_KEYS = {
    field.name for kind in KINDS.values() for field in dataclasses.fields(kind.Config.recipe_keys)
} - {"kind", "start_from"}
"""The recipe's keys that describe a new drafter of a built-in kind. `start_from` overrules them."""


def check_rows(recipe: Recipe, mesh: tuple[int, int]) -> None:
    if recipe.batch.rows % max(mesh[0], 1):
        raise InputError(
            f"a data axis of {mesh[0]} does not divide batch.rows = {recipe.batch.rows}; change one"
        )


def custom_kind(settings: Settings) -> Kind | None:
    """The user's own kind of drafter; None for a built-in one, which a saved config names."""
    return None if settings.kind in KINDS else settings.kind


def drafter_skeleton(
    target: Target, settings: Settings, thinking: bool = False, layers: tuple[int, ...] = ()
) -> Drafter:
    """Declares and checks the drafter that `settings` describe, without weights.

    Args:
        layers: The feature layers that a run has begun with, which it keeps as they are.
    """
    kind, metadata = kind_named(settings.kind), Metadata(thinking)
    if settings.start_from is None:
        if built_in_base(kind):
            settings = _with_feature_layers(settings, layers)
        added = kind.Config.added_in(settings)
        config = dataclasses.replace(kind.Config.for_target(target, settings), **added)
    else:
        changed = (k for k, usual in defaults(settings).items() if getattr(settings, k) != usual)
        if unused := ", ".join(sorted(SIZE_KEYS.intersection(changed))):
            log.info("Not using the recipe's %s, since start_from has its own sizes", unused)
        found, config, learnt = read_config(settings.start_from, _kind_of_start(settings))
        if custom_kind(settings) and found is not kind:
            config = _as_variant(config, found, kind, settings)
        kind, config = kind if custom_kind(settings) else found, config.completed(target)
        metadata = dataclasses.replace(learnt, thinking=thinking or learnt.thinking)
    config.check_target(target)
    skeleton = declare(kind, config, metadata, Scope(target.mesh))
    with reading(f"the config of {kind.kind}, as its config.json would hold it,"):
        parse_config(json.loads(json.dumps(config_json(skeleton))), kind)
    if any(isinstance(tensor, Selection) for tensor in skeleton.names.declared):
        raise InputError(
            "the model axis is larger than the drafter's number of KV heads, whose copies would "
            "drift apart in training; raise drafter.kv_heads, or use the data axis"
        )
    return skeleton


def _kind_of_start(settings: Settings) -> Kind | None:
    """The user's class that `start_from` is read with. A variant may start from a built-in kind."""
    own = custom_kind(settings)
    is_variant = own and built_in_base(kind_named(own))
    return None if is_variant and not needs_a_kind(settings.start_from or "") else own


def _as_variant(config: Any, found: type[Drafter], kind: type[Drafter], settings: Settings) -> Any:
    if built_in_base(kind) is not found:
        raise InputError(
            f"{settings.start_from} is of the kind {found.kind}; to start from it, make "
            f"{kind.kind} a subclass of {found.__name__}"
        )
    return kind.Config(**vars(config), **kind.Config.added_in(settings))


def load_start(target: Target, settings: Settings) -> Drafter | None:
    """The drafter that `start_from` names, if it names one."""
    name = settings.start_from
    return None if name is None else load_drafter(name, target, kind=_kind_of_start(settings))


def _with_feature_layers(settings: Any, begun: tuple[int, ...]) -> Any:
    """Sorts a new drafter's feature layers and drops repeats, as SGLang and vLLM capture them."""
    asked = tuple(settings.feature_layers or ())
    layers = begun or tuple(sorted(set(asked)))
    if not begun and layers != asked:
        log.info("Reading the feature layers as %s, as SGLang and vLLM would", list(layers))
    return dataclasses.replace(settings, feature_layers=layers or None)


def new_drafter(target: Target, seed: int = 0, **sizes: Any) -> Drafter:
    """A drafter of random weights. `sizes` are the keys of a recipe's `[drafter]` section."""
    skeleton = drafter_skeleton(target, read_settings(sizes, "the call"))
    return _random(target, skeleton, seed, np.zeros(target.config.vocab_size))


def _random(target: Target, skeleton: Drafter, seed: int, counts: np.ndarray) -> Drafter:
    """Random weights. A variant gets those of its built-in kind wherever it has the same tensor."""
    base = built_in_base(type(skeleton))
    like = base.declare(skeleton.config, Scope(target.mesh)) if base else ()
    return initialise(skeleton, seed, target.mesh, target.dtype, like).started(target, counts)


def takes_shortlist(target: Target, drafter: Drafter) -> bool:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype or "f"), drafter)
    return jax.eval_shape(lambda t, d: d.restricted(t, [0]).draft_head, target, shapes) is not None


def with_shortlist(
    target: Target, skeleton: Drafter, recipe: Recipe, counts: np.ndarray
) -> Drafter:
    """Gives the drafter a shortlist of frequent tokens, if it can use one and they cover enough.

    A `start_from` drafter keeps its own, with the corpus's frequent tokens added. If it has none
    it gets none, since it knows tokens that this corpus lacks.
    """
    before = skeleton.metadata.shortlist
    frequent = np.argsort(-counts, kind="stable")[: len(counts) // SHORTLIST_SHARE]
    is_covered = counts[frequent].sum() >= _SHORTLIST_COVERAGE * counts.sum()
    is_new = recipe.drafter.start_from is None
    if not (before or (is_new and is_covered and takes_shortlist(target, skeleton))):
        return skeleton
    shortlist = tuple(sorted({*before, *frequent[counts[frequent] > 0].tolist()}))
    return skeleton.replace(metadata=dataclasses.replace(skeleton.metadata, shortlist=shortlist))


def with_window(skeleton: Drafter, recipe: Recipe, lengths: np.ndarray) -> Drafter:
    """Limits the drafter's context to the length of the texts that it is trained on.

    A `start_from` drafter with no window gets none, since it may have learnt from texts of any
    length.
    """
    before = skeleton.metadata.window
    if recipe.drafter.start_from is not None and before is None:
        return skeleton
    usual = int(np.quantile(lengths, _WINDOW_QUANTILE, method="higher"))
    window = max(before or 0, min(usual, recipe.batch.row_length))
    return skeleton.replace(metadata=dataclasses.replace(skeleton.metadata, window=window))


def make_optimiser(recipe: OptimiserRecipe, steps: int) -> optax.GradientTransformation:
    warmup, peak = int(recipe.warmup * steps), recipe.learning_rate
    rate = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps)
    return optimiser_at(recipe, rate)


def optimiser_at(recipe: OptimiserRecipe, rate: optax.Schedule) -> optax.GradientTransformation:
    def is_matrix(drafter: Drafter) -> Any:
        return jax.tree.map(lambda x: x.ndim == 2, drafter)

    if recipe.name == "muon":
        # Scaled to AdamW's update size, so that one learning rate means the same for both.
        rule = optax.contrib.muon(rate, weight_decay=recipe.weight_decay, consistent_rms=0.2)
    else:
        rule = optax.adamw(rate, b2=0.95, weight_decay=recipe.weight_decay, mask=is_matrix)
    return optax.chain(optax.clip_by_global_norm(recipe.clip), rule)


def _loss(recipe: LossRecipe) -> Loss:
    distil = recipe.labels == "distribution"
    if recipe.function is None:
        loss = DPace(distil) if recipe.weights == "d-pace" else Decayed(recipe.gamma, distil)
        return MostlyL1(loss) if recipe.labels == "l1" else loss
    own: Loss = load_named(recipe.function)
    if isinstance(own, type) or not callable(own):
        raise InputError(f"{recipe.function} is no loss function; name a function of Scores")
    return own


def make_objective(recipe: Recipe, target: Target) -> Objective:
    return Objective(
        loss=_loss(recipe.loss),
        temperature=recipe.loss.temperature,
        dtype=recipe.optimiser.dtype or target.dtype.name,
        accumulate=recipe.batch.accumulate,
        rematerialise=recipe.optimiser.rematerialise,
        curriculum=recipe.loss.curriculum,
    )


def for_each_block_size(
    objective: Objective, skeleton: Drafter, short_block: int | None
) -> list[Objective]:
    """An objective for the drafter's own block size, then one for `short_block` if it is set."""
    if short_block is None:
        return [objective]
    if short_block >= (own := skeleton.config.block_size):
        raise InputError(
            f"batch.short_block cannot be {short_block}; use less than the block, {own}"
        )
    return [objective, dataclasses.replace(objective, block_size=short_block)]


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
    skeleton: Drafter, optimiser: optax.GradientTransformation, mesh: Mesh
) -> TrainState:
    """The training state's shapes and shardings, without any arrays.

    Each matrix, and its optimiser state, is sharded over all devices.
    """
    drafter = abstract(skeleton, mesh, jnp.float32)
    state: TrainState = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=spread(mesh, x.shape)),
        jax.eval_shape(lambda drafter: TrainState.create(drafter, optimiser), drafter),
    )
    return state


def first_drafter(
    target: Target, skeleton: Drafter, start: Drafter | None, seed: int, counts: np.ndarray
) -> Drafter:
    """The drafter before the first step: the weights of `start`, and new ones for any others."""
    # Only the tensors that the skeleton declares are taken. A full embedding or head in the loaded
    # drafter is a copy of the target's.
    if start is not None and type(start) is type(skeleton):
        return skeleton.names.assembled(skeleton, skeleton.names.published(start))
    new = _random(target, skeleton, seed, counts)
    if start is None:
        return new
    tensors = new.names.published(new) | start.names.published(start)
    return skeleton.names.assembled(skeleton, tensors)


def first_state(
    target: Target,
    drafter: Drafter,
    is_new: bool,
    optimiser: optax.GradientTransformation,
    batch: Batch,
) -> TrainState:
    """The state before the first step, with the features scaled by their size in `batch`."""

    def create(target: Target, drafter: Drafter, batch: Batch) -> TrainState:
        scale = _feature_scale(target, drafter, batch)
        # Random weights are meant for scaled features, and trained ones for the real features.
        start = drafter.scale_features(1 / scale) if is_new else drafter
        return TrainState.create(start, optimiser, scale)

    shapes = jax.eval_shape(create, target, drafter, batch)
    shardings = jax.tree.map(lambda x: spread(target.mesh, x.shape), shapes)
    state: TrainState = jax.jit(create, out_shardings=shardings)(target, drafter, batch)
    return state


def compiled_step(
    target: Target,
    state: TrainState,
    optimiser: optax.GradientTransformation,
    objective: Objective,
) -> Any:
    """Jits `train_step` as a function of the target, the state, the batch and `progress=`."""
    return jax.jit(
        functools.partial(train_step, optimiser=optimiser, objective=objective),
        donate_argnums=1,
        out_shardings=(shardings_of(state), sharding(target.mesh, ())),
    )


def shardings_of(arrays: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, arrays)
