"""The weights of `ngram` and `noise-aware`, by maximum likelihood on recorded answers."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ddtree_jax.drafters import Drafter
from ddtree_jax.engine.shaping import prepare_shape
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation.chunks import Chunk, Chunks
from ddtree_jax.evaluation.recording import Recording, Take
from ddtree_jax.ops.mesh import constrain
from ddtree_jax.progress import log, progress
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Draft, NGram, NoiseAware
from ddtree_jax.tree.draft import each_row
from ddtree_jax.tree.evidence import FEATURES
from ddtree_jax.tree.fitted import Fitted
from ddtree_jax.tree.ngrams import Counts

DEFAULT_ENTRIES = 1_200_000

# Neighbouring anchors tell much the same.
_STRIDE = 2
# What follows a path that no tree would hold does not matter.
_LEAST_PATH_PROBABILITY = 0.004
# Holds a weight near its guess where the answers say little.
_RIDGE = 2.0
_NEWTON_STEPS = 5


class _Cases(NamedTuple):
    """The options after the true path, in each slot of each anchor, and which one was true."""

    features: Float[Array, "*cases options features"]
    possible: Bool[Array, "*cases options"]
    situation: Float[Array, "*cases situations"]
    label: Int[Array, " *cases"]
    answered: Bool[Array, " *cases"]


def _cases_of(shape: NGram, draft: Draft, future: Int[Array, " slots_plus_1"]) -> _Cases:
    witness, path = shape.witness(draft), jnp.append(draft.root, future)

    def in_slot(slot: Array) -> _Cases:
        so_far = jnp.roll(path, -1 - slot)[None]
        tokens, possible, features, situation = witness(so_far, slot)
        columns = [features.get(name, jnp.zeros(tokens.shape))[0] for name in FEATURES]
        is_true = (possible & (tokens == future[slot]))[0].at[-1].set(True)
        case = (jnp.stack(columns, -1), possible[0], situation[0], is_true.argmax())
        return _Cases(*case, future[slot] >= 0)

    cases: _Cases = jax.lax.map(in_slot, jnp.arange(draft.slots))
    return cases


@jax.jit
def _gather(target: Target, drafter: Drafter, chunk: Chunk, shapes: list[NGram]) -> list[_Cases]:
    drafts = chunk.drafts(target, drafter)
    cases = [each_row(functools.partial(_cases_of, s), drafts, chunk.future) for s in shapes]
    return list(jax.tree.map(lambda x: constrain(x, target.mesh), cases))


def _log_probs(cases: _Cases, weights: np.ndarray) -> np.ndarray:
    """As `tree.fitted.weigh`."""
    mixed = (cases.situation @ weights.astype(np.float32))[..., None]
    scores = np.where(cases.possible, (cases.features @ mixed)[..., 0], -np.inf)
    scores -= scores.max(-1, keepdims=True)
    return np.asarray(scores - np.log(np.exp(scores).sum(-1, keepdims=True)))


def _of_label(cases: _Cases, values: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, np.asarray(cases.label)[..., None], -1)[..., 0]


def _relevant(cases: _Cases, weights: np.ndarray) -> _Cases:
    """The cases whose path a tree might hold, under these weights."""
    offered = cases.label < cases.possible.shape[-1] - 1
    steps = np.where(offered, np.exp(_of_label(cases, _log_probs(cases, weights))), 0)
    reach = np.cumprod(np.pad(steps[:, :-1], [(0, 0), (1, 0)], constant_values=1), axis=1)
    return _Cases(*(x[cases.answered & (reach > _LEAST_PATH_PROBABILITY)] for x in cases))


def _newton(cases: _Cases, weights: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """The loss is convex. A step is halved until it helps."""

    def loss(weights: np.ndarray) -> float:
        likelihood = _of_label(cases, _log_probs(cases, weights)).sum(dtype=float)
        return float(_RIDGE / 2 * ((weights - guess) ** 2).sum() - likelihood)

    features, situation = np.asarray(cases.features), np.asarray(cases.situation)
    pairs = (situation[:, :, None] * situation[:, None]).reshape(len(situation), -1)
    for _ in range(_NEWTON_STEPS):
        probs = np.exp(_log_probs(cases, weights))[:, None]
        centred = features - probs @ features
        gradient = _RIDGE * (weights - guess)
        gradient -= situation.T @ centred[np.arange(len(centred)), cases.label]
        spread = (centred.swapaxes(1, 2) * probs) @ centred
        blocks = (pairs.T @ spread.reshape(len(spread), -1)).reshape(
            len(weights), len(weights), *spread.shape[1:]
        )
        hessian = blocks.swapaxes(1, 2).reshape(weights.size, -1) + _RIDGE * np.eye(weights.size)
        step, before = (
            np.linalg.solve(hessian, gradient.ravel()).reshape(weights.shape),
            loss(weights),
        )
        trials = (weights - step / 2**halvings for halvings in range(12))
        weights = next((trial for trial in trials if loss(trial) < before), weights)
    return weights


def _fit_model(name: str, cases: _Cases, guess: np.ndarray) -> np.ndarray:
    weights = guess
    # Which cases matter depends on the weights, so they are chosen again with better ones.
    for _ in range(2):
        relevant = _relevant(cases, weights)
        weights = _newton(relevant, weights, guess)
    before, after = (-_of_label(relevant, _log_probs(relevant, w)).mean() for w in (guess, weights))
    log.info("%s: loss %.3f, from %.3f, on %d guesses", name, after, before, len(relevant.label))
    return weights.astype(np.float32)


def _count(
    corpus: Iterable[tuple[np.ndarray, np.ndarray]], takes: Sequence[Take], entries: int
) -> Counts | None:
    """Without the answers to the recorded prompts, or the weights would overrate the counts."""
    prompts = {tuple(take.prompt_ids) for take in takes}
    documents = [
        (tokens, is_answer)
        for tokens, is_answer in corpus
        if is_answer.any() and tuple(tokens[: is_answer.argmax()].tolist()) not in prompts
    ]
    return Counts.of(documents, entries) if documents else None


def fit(
    target: Target,
    drafter: Drafter,
    recordings: Sequence[Recording],
    corpus: Iterable[tuple[np.ndarray, np.ndarray]] = (),
    *,
    entries: int = DEFAULT_ENTRIES,
    shortlist: bool = False,
) -> Fitted:
    """Fits the weights that `NGram` and `NoiseAware` take as `fitted`.

    Args:
        recordings: Of prompts that the drafter was not trained on, and that you will not report
            on. Greedy answers fit the greedy weights; those at temperature 1 fit the others.
        corpus: Answers of the target's, as tokens and `is_answer`, whose n-grams are counted.
        entries: The most n-grams that are kept, at two bytes each.
        shortlist: Makes the drafter's shortlist the default for these shapes.
    """
    for recording in recordings:
        recording.check_models(target, drafter)
    takes = [take for recording in recordings for take in recording.takes if take.anchors]
    if not takes:
        raise InputError("the answers have no rounds to fit on; record longer ones")
    fitted = Fitted.guess().replace(counts=_count(corpus, takes, entries), shortlist=shortlist)
    drafter, _ = prepare_shape(target, drafter, NGram(fitted=fitted))
    ngram, noise_alone = NGram(fitted=fitted), NoiseAware(fitted=fitted, ngram=False)
    groups = {False: [ngram, noise_alone], True: [ngram, noise_alone, NoiseAware(fitted=fitted)]}
    weights = {name: np.asarray(guess) for name, guess in fitted.weights.items()}
    for sampled, shapes in groups.items():
        if not (own := [take for take in takes if (take.temperature > 0) == sampled]):
            continue
        chunks, gathered = Chunks(own, _STRIDE), []
        with progress("Gathering evidence", len(chunks)) as show:
            for chunk in chunks:
                gathered.append(jax.device_get(_gather(target, drafter, chunk, shapes)))
                show(len(gathered), "chunks")
        for shape, cases in zip(shapes, chunks.join(gathered), strict=True):
            name = shape.model(sampled)
            weights[name] = _fit_model(name, cases, weights[name])
    return fitted.replace(weights=weights)
