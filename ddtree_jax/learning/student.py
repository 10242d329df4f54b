"""The drafter that is being trained, with its n-gram counts, its shapes and its shortlist."""

import collections
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.config import Metadata
from ddtree_jax.drafters.fitted_file import fitted_bytes, fitted_of
from ddtree_jax.drafters.tree_choice import SHORTLIST_SHARE
from ddtree_jax.evaluation.recorded import fitting
from ddtree_jax.evaluation.recorded.likelihood import Cases
from ddtree_jax.learning.traffic import ROW_LENGTH, Answer, Traffic, batch_of
from ddtree_jax.targets.target import Target
from ddtree_jax.training import setup
from ddtree_jax.training.data.batches import Batch, draw_vocabulary
from ddtree_jax.training.recipe import BatchRecipe, LossRecipe, OptimiserRecipe, Recipe
from ddtree_jax.training.step import Objective, TrainState, train_step
from ddtree_jax.tree.ngrams import Counts

# Muon learns much more from each token, but its update costs as much as several rows. So a drafter
# that has only to adapt takes many small steps of AdamW instead.
_FROM_NOTHING = Recipe(
    batch=BatchRecipe(accumulate=4), optimiser=OptimiserRecipe("muon", learning_rate=4e-3)
)
_FINE_TUNING = Recipe(
    batch=BatchRecipe(anchors=64), optimiser=OptimiserRecipe("adamw", learning_rate=4e-4)
)
_WARM_UP_STEPS, _STEPS_AT_FULL_RATE, _LEAST_SHARE_OF_RATE = 8, 200, 0.2
# The weights that are tried are an average over about the last quarter of the steps.
_AVERAGED_SHARE, _MOST_AVERAGED_STEPS = 4, 100
_SOFTMAX_KEPT, _SOFTMAX_SAMPLED = 3584, 512
_LEAST_CASES, _MOST_CASES, _FITTING_RATE = 8000, 40_000, 0.005


def new_student(target: Target) -> Drafter:
    """A small drafter of random weights, for a target that has none."""
    mlp_size = -(-3 * target.config.hidden_size // 256) * 128
    drafter = setup.new_drafter(target, layers=2, causal=True, mlp_size=mlp_size)
    # Any tokens will do for now: the traffic chooses the real ones.
    size = target.config.vocab_size // SHORTLIST_SHARE
    shortlist = tuple(range(size)) if size >= _SOFTMAX_KEPT else ()
    return drafter.replace(metadata=Metadata(True, shortlist, window=ROW_LENGTH))


def _rate(peak: float, earlier_steps: int, step: Any) -> Any:
    """A schedule with no end. The optimiser's state is not saved, so each start warms up."""
    decay = jnp.maximum(
        (1 + (earlier_steps + step) / _STEPS_AT_FULL_RATE) ** -0.5, _LEAST_SHARE_OF_RATE
    )
    return peak * decay * jnp.minimum((step + 1) / _WARM_UP_STEPS, 1)


def _step_and_average(
    optimiser: optax.GradientTransformation,
    objective: Objective,
    target: Target,
    both: tuple[TrainState, Drafter],
    batch: Batch,
    share: jax.Array,
) -> tuple[TrainState, Drafter]:
    state, _ = train_step(target, both[0], batch, optimiser, objective)
    return state, optax.incremental_update(state.weights, both[1], share)


class Student:
    """Trains a copy of a drafter.

    Args:
        is_new: Whether the drafter began with random weights, in this run or an earlier one.
        steps: How many steps it has taken in earlier runs.
    """

    def __init__(self, target: Target, start: Drafter, is_new: bool, steps: int) -> None:
        recipe = _FROM_NOTHING if is_new else _FINE_TUNING
        loss = LossRecipe(**{**start.config.default_loss, "curriculum": 0.0})
        objective = setup.make_objective(dataclasses.replace(recipe, loss=loss), target)
        if target.backend.has_fast_bfloat16:
            objective = dataclasses.replace(objective, dtype="bfloat16")
        rate = functools.partial(_rate, recipe.optimiser.learning_rate, steps)
        self._optimiser = setup.optimiser_at(recipe.optimiser, rate)
        step = functools.partial(_step_and_average, self._optimiser, objective)
        self._step = jax.jit(step, donate_argnums=1)
        self._rows, self._anchors = recipe.batch.accumulate, recipe.batch.anchors
        self._random = np.random.default_rng(steps)
        self._is_random, self.steps = is_new and not steps, steps
        self._cases: dict[str, list[Cases]] = collections.defaultdict(list)
        self._new_cases: collections.Counter[str] = collections.Counter()
        own, entries = fitted_of(start), fitting.DEFAULT_ENTRIES
        if own.counts:
            self._fitted = fitting.with_networks(own.replace(counts=own.counts.grown(entries)))
        else:
            shortlist = bool(start.metadata.shortlist)
            self._fitted = fitting.starting_shapes(Counts.empty(entries), shortlist)
        self._priority = np.zeros(target.config.vocab_size)
        self.go_back_to(start)

    def go_back_to(self, drafter: Drafter) -> None:
        """Starts again from a drafter's weights, and its shapes' weights if it has any."""
        self._start, self._steps_since_start = drafter, 0
        self._training: tuple[TrainState, Drafter] | None = None
        if (own := fitted_of(drafter)).counts and own.networks:
            self._fitted = own.replace(counts=self._fitted.counts)

    def train(self, target: Target, traffic: Traffic) -> None:
        """Takes one step."""
        batch = traffic.next_batch(self._rows, self._anchors, self._random)
        shares = traffic.token_shares(target.config.vocab_size)
        self._training = self._stepped(target, self._training, batch, shares + self._priority)
        self.steps, self._steps_since_start = self.steps + 1, self._steps_since_start + 1
        self._is_random = False

    def warm_up(self, target: Target, answer: Answer) -> None:
        batch = batch_of([answer.pieces] * self._rows, self._anchors, self._random)
        first = self._stepped(target, None, batch, self._priority)
        self._stepped(target, first, batch, self._priority)

    def _stepped(self, target: Target, both: Any, batch: Batch, counts: np.ndarray) -> Any:
        # The buffer may end with features that only the drafter in use reads.
        assert batch.features is not None
        batch = batch._replace(
            features=batch.features[:, :, : len(self._start.config.feature_layers) + 1]
        )
        if len(counts) > _SOFTMAX_KEPT + _SOFTMAX_SAMPLED:
            sizes, tokens = (_SOFTMAX_KEPT, _SOFTMAX_SAMPLED), np.asarray(batch.tokens)
            batch = batch._replace(vocabulary=draw_vocabulary(counts, tokens, *sizes, self._random))
        if both is None:
            bare = self._start.replace(metadata=Metadata())
            state = setup.first_state(target, bare, self._is_random, self._optimiser, batch)
            both = state, jax.tree.map(jnp.copy, state.weights)
        share = _AVERAGED_SHARE / (self._steps_since_start + _AVERAGED_SHARE)
        share32 = np.float32(max(share, 1 / _MOST_AVERAGED_STEPS))
        return jax.block_until_ready(self._step(target, both, batch, share32))

    def count(self, traffic: Traffic) -> None:
        """Adds the n-grams of the answers that are no longer held out."""
        assert self._fitted.counts
        if documents := traffic.take_uncounted():
            self._fitted = self._fitted.replace(counts=self._fitted.counts.plus(documents))
        assert self._fitted.counts
        earlier = self._fitted.counts.of_tokens(len(self._priority))
        self._priority = earlier / max(earlier.sum(), 1) + traffic.token_shares(len(earlier))

    def add_evidence(self, model: str, cases: Cases) -> None:
        """Keeps cases from an answer that it has not learnt, for one of the shapes' models."""
        kept = self._cases[model]
        kept.append(cases)
        self._new_cases[model] += len(cases.label)
        while sum(len(each.label) for each in kept) > _MOST_CASES:
            del kept[0]

    def fit_shapes(self) -> None:
        """Fits each of the shapes' models that has enough new cases."""
        for model, kept in self._cases.items():
            if self._new_cases[model] >= _LEAST_CASES:
                del self._new_cases[model]
                cases = jax.tree.map(lambda *x: np.concatenate(x), *kept)
                self._fitted, _ = fitting.with_model(self._fitted, model, cases, rate=_FITTING_RATE)

    def drafter(self, target: Target) -> Drafter:
        """What it has learnt so far, rounded as it would be saved."""
        drafter = self._start
        if self._training:
            state, average = self._training
            trained = state.replace(weights=average).drafter.astype(jnp.bfloat16)
            drafter = jax.tree.map(jnp.copy, trained.astype(target.dtype))
        # The shortlist keeps its length, so that nothing is compiled. Its own tokens win ties.
        before = list(self._start.metadata.shortlist)
        is_new = ~np.isin(np.arange(len(self._priority)), before)
        shortlist = np.sort(np.lexsort((is_new, -self._priority))[: len(before)])
        changes: dict[str, Any] = {
            "shortlist": tuple(shortlist.tolist()),
            "shapes": fitted_bytes(self._fitted, by_training=True),
        }
        return drafter.replace(metadata=dataclasses.replace(self._start.metadata, **changes))
