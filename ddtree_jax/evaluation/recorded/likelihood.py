"""Fits a shape's scorer, a log-linear model with a small network, to the tokens that came true."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from ddtree_jax.tree.evidence import Evidence
from ddtree_jax.tree.fitted import Weights, weigh
from ddtree_jax.tree.network import Network

Model = tuple[Weights, Network]

# What follows a path that no tree would hold does not matter. Which paths those are depends on
# the model, so they are chosen again in each of several rounds.
_LEAST_PATH_PROBABILITY, _ROUNDS = 0.01, 4
_EPOCHS_IN_A_ROUND, _BATCH = 2, 128
_RATE, _DECAY, _FIRST_SCALE = 0.02, 0.05, 0.12
_ADAM = optax.scale_by_adam()


class Cases(NamedTuple):
    """Training examples: the options for the next token after each prefix of a true path.

    The cases of one root are consecutive, from `depth` 0 on.

    Attributes:
        label: The index of the true option; -1 if the answer had ended.
    """

    evidence: Evidence
    label: Int[Array, " *cases"]
    depth: Int[Array, " *cases"]

    def take(self, index: np.ndarray) -> "Cases":
        taken: Cases = jax.tree.map(lambda x: x[index], self)
        return taken


class _InputStatistics(NamedTuple):
    """The means and deviations by which the network's inputs are standardised in training."""

    option_mean: np.ndarray
    option_deviation: np.ndarray
    path_mean: np.ndarray
    path_deviation: np.ndarray

    @classmethod
    def of(cls, evidence: Evidence) -> "_InputStatistics":
        options, paths = np.float32(evidence.of_options), np.asarray(evidence.of_path)
        deviations = [np.maximum(x, 0.25) for x in (options.std((0, 2)), paths.std(0))]
        return cls(options.mean((0, 2)), deviations[0], paths.mean(0), deviations[1])

    def folded(self, model: Model) -> Model:
        """Folds the standardisation into the network, which then takes raw inputs."""
        weights, network = model
        of_option = network.of_option / self.option_deviation[:, None]
        of_path = network.of_path / self.path_deviation[:, None]
        bias = network.bias - self.option_mean @ of_option - self.path_mean @ of_path
        return weights, Network(of_option, of_path, bias, network.output)

    def unfolded(self, model: Model) -> Model:
        """The inverse of `folded`."""
        weights, (of_option, of_path, bias, output) = model[0], vars(model[1]).values()
        return weights, Network(
            of_option * self.option_deviation[:, None],
            of_path * self.path_deviation[:, None],
            bias + self.option_mean @ of_option + self.path_mean @ of_path,
            output,
        )


def silent_network() -> Network:
    """A network with random first weights and a zero output layer, so that it adds nothing yet."""
    random, shapes = np.random.default_rng(0), Network.shapes()
    parts: dict[str, Any] = {
        part: np.float32(random.normal(0, _FIRST_SCALE * (len(shape) == 2), shape))
        for part, shape in shapes.items()
    }
    return Network(**parts)


@jax.jit
def _log_likelihoods(model: Model, stats: _InputStatistics, cases: Cases) -> Float[Array, " cases"]:
    weights, network = stats.folded(model)
    evidence = cases.evidence._replace(of_options=cases.evidence.of_options.astype(jnp.float32))
    log_probs = weigh(evidence, weights, network(evidence))
    return jnp.take_along_axis(log_probs, cases.label[:, None], axis=1)[:, 0]


@jax.jit
def _step(
    model: Model, moments: Any, start: Model, stats: _InputStatistics, cases: Cases, rate: float
) -> tuple[Model, Any]:
    """One step of AdamW, whose weight decay pulls towards `start` instead of zero."""
    gradient = jax.grad(lambda x: -_log_likelihoods(x, stats, cases).mean())(model)
    change, moments = _ADAM.update(gradient, moments)
    stepped = jax.tree.map(
        lambda x, d, x0: x - rate * (d + _DECAY * (x - x0)), model, change, start
    )
    return stepped, moments


def _all_log_likelihoods(model: Model, stats: _InputStatistics, cases: Cases) -> np.ndarray:
    count = len(cases.label)
    batches = np.resize(np.arange(count), (-(-count // _BATCH), _BATCH))
    return np.concatenate([_log_likelihoods(model, stats, cases.take(x)) for x in batches])[:count]


def _relevant(cases: Cases, log_likelihoods: np.ndarray) -> np.ndarray:
    """The indices of the cases whose path is likely enough that a tree might hold it."""
    before = np.cumsum(log_likelihoods, dtype=float) - log_likelihoods
    reach = before - before[np.arange(len(before)) - cases.depth]
    return np.flatnonzero(reach > np.log(_LEAST_PATH_PROBABILITY))


def fit_model(
    cases: Cases, weights: Weights, network: Network, rate: float = _RATE
) -> tuple[Model, str]:
    """Fits a model from `weights` and `network`, and describes the fit."""
    random = np.random.default_rng(0)
    stats = _InputStatistics.of(cases.take(random.choice(len(cases.label), 32 * _BATCH)).evidence)
    is_silent = not network.output.any()  # Its random weights are meant for standardised inputs.
    model = start = (weights, silent_network()) if is_silent else stats.unfolded((weights, network))
    moments, at_first = _ADAM.init(model), _all_log_likelihoods(model, stats, cases)
    latest, batches = at_first, -(-len(cases.label) * _EPOCHS_IN_A_ROUND // _BATCH)
    for rates in np.linspace(rate, 0, _ROUNDS * batches).reshape(_ROUNDS, -1):
        relevant = _relevant(cases, latest)
        for current in rates:
            batch = cases.take(random.choice(relevant, _BATCH))
            model, moments = _step(model, moments, start, stats, batch, current)
        latest = _all_log_likelihoods(model, stats, cases)
    after, before = -latest[relevant].mean(), -at_first[relevant].mean()
    summary = f"loss {after:.3f}, from {before:.3f}, on {len(relevant)} guesses"
    return jax.device_get(stats.folded(model)), summary
