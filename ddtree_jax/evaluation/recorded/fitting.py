"""Fits the `ngram` and `noise-aware` tree shapes to recorded answers, by maximum likelihood."""

import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.fitted_file import bundled_fitted, fitted_of
from ddtree_jax.drafters.tree_choice import prepare_shape
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation.provenance import normalised_prompt
from ddtree_jax.evaluation.recorded.chunks import Chunk, Chunks
from ddtree_jax.evaluation.recorded.likelihood import Cases, fit_model, silent_network
from ddtree_jax.evaluation.recorded.recording import RecordedAnswer, Recording
from ddtree_jax.ops.mesh import constrain
from ddtree_jax.progress import log, progress
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Draft, NGram, NoiseAware
from ddtree_jax.tree.draft import each_row
from ddtree_jax.tree.fitted import MODELS, Fitted
from ddtree_jax.tree.ngrams import Counts

DEFAULT_ENTRIES = 1_200_000

# Neighbouring anchors give much the same evidence, so every second one is enough.
_STRIDE = 2


def _cases_of(
    shape: NGram, draft: Draft, tokens: Int[Array, " length"], root_at: Int[Array, ""]
) -> Cases:
    """The training cases of one anchor: the options at each depth of the true continuation."""
    witness, deepest = shape.witness(draft), shape.deepest(draft.slots)
    path = tokens.take(root_at + jnp.arange(deepest + 1), fill_value=-1)

    def at_depth(depth: Array) -> Cases:
        evidence = jax.tree.map(lambda x: x[0], witness(jnp.roll(path, -1 - depth)[None], depth))
        is_true = (evidence.possible & (evidence.tokens == path[depth + 1])).at[-1].set(True)
        narrow = evidence._replace(of_options=evidence.of_options.astype(jnp.float16))
        return Cases(narrow, jnp.where(path[depth + 1] >= 0, is_true.argmax(), -1), depth)

    cases: Cases = jax.lax.map(at_depth, jnp.arange(deepest))
    return cases


@jax.jit
def gather_cases(
    target: Target, drafter: Drafter, chunk: Chunk, shapes: list[NGram]
) -> list[Cases]:
    rows = (chunk.drafts(target, drafter), chunk.tokens, chunk.root_at)
    cases = [each_row(functools.partial(_cases_of, shape), *rows) for shape in shapes]
    return list(jax.tree.map(lambda x: constrain(x, target.mesh), cases))


def reachable_cases(cases: Cases, anchors: int) -> Cases:
    """Flattens the cases of a chunk's first `anchors`, keeping those that a tree could reach.

    A case is out of reach if an earlier token of its path was not among the options.
    """
    label = np.asarray(cases.label)
    missed = label == cases.evidence.tokens.shape[-1] - 1
    kept = (label >= 0) & (missed.cumsum(1) == missed) & (np.arange(len(label)) < anchors)[:, None]
    reachable: Cases = jax.tree.map(lambda x: np.asarray(x)[kept], cases)
    return reachable


def _count(
    target: Target,
    corpus: Iterable[tuple[np.ndarray, np.ndarray]],
    answers: Sequence[RecordedAnswer],
    entries: int,
) -> Counts | None:
    """Counts the corpus's n-grams, or returns None if no document is left.

    Answers to the recorded prompts are left out, or the fitted weights would overrate the counts.
    """
    prompts = {normalised_prompt(target, answer.prompt_ids) for answer in answers}

    def is_recorded(tokens: np.ndarray, is_answer: np.ndarray) -> bool:
        starts = np.flatnonzero(is_answer[1:] & ~is_answer[:-1]) + 1
        return any(
            normalised_prompt(target, tokens[:start].tolist()) in prompts for start in starts
        )

    documents = [each for each in corpus if each[1].any() and not is_recorded(*each)]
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
        recordings: Answers to prompts that the drafter was not trained on, and that you will not
            report on. Greedy answers fit the greedy weights; those at temperature 1 fit the others.
        corpus: Documents that the target wrote, as tokens and `is_answer`, whose n-grams are
            counted. With none, the drafter's own counts and weights are kept and fitted further.
        entries: The most n-grams that are kept, at two bytes each.
        shortlist: Makes the drafter's shortlist the default for these shapes.
    """
    checked = (recording.for_models(target, drafter) for recording in recordings)
    answers = [answer for recording in checked for answer in recording.takes if answer.anchors]
    if not answers:
        raise InputError("the answers have no rounds to fit on; record longer ones")
    counts, own = _count(target, corpus, answers, entries), fitted_of(drafter)
    start = starting_shapes(counts, shortlist)
    if counts is None and own.counts:
        start = with_networks(own.replace(shortlist=shortlist))
    return refit(target, drafter, answers, start, log.info)


def starting_shapes(counts: Counts | None, shortlist: bool) -> Fitted:
    """The shapes that fitting starts from.

    The evidence means the same for any drafter, so with counts they have the bundled drafter's
    weights, which a few answers need only adjust.
    """
    start = bundled_fitted() if counts else Fitted.guess()
    return with_networks(start.replace(counts=counts, shortlist=shortlist))


def with_networks(fitted: Fitted) -> Fitted:
    return fitted.replace(networks=fitted.networks or dict.fromkeys(MODELS, silent_network()))


def with_model(fitted: Fitted, name: str, cases: Cases, **options: float) -> tuple[Fitted, str]:
    """The shapes with one of their models fitted further, and a description of that fit."""
    networks = fitted.networks or {}
    (weights, network), summary = fit_model(cases, fitted.weights[name], networks[name], **options)
    changes = {
        "weights": {**fitted.weights, name: weights},
        "networks": {**networks, name: network},
    }
    return fitted.replace(**changes), summary


def refit(
    target: Target,
    drafter: Drafter,
    answers: Sequence[RecordedAnswer],
    fitted: Fitted,
    report: Callable[..., None] = log.debug,
) -> Fitted:
    """Fits the weights further, on answers that neither the drafter nor the counts have seen."""
    drafter, _ = prepare_shape(target, drafter, NGram(fitted=fitted))
    ngram, noise_alone = NGram(fitted=fitted), NoiseAware(fitted=fitted, ngram=False)
    groups = {False: [ngram, noise_alone], True: [ngram, noise_alone, NoiseAware(fitted=fitted)]}
    for sampled, shapes in groups.items():
        if not (own := [x for x in answers if x.anchors and (x.temperature > 0) == sampled]):
            continue
        chunks, gathered = Chunks(own, _STRIDE), []
        with progress("Gathering evidence", len(chunks)) as show:
            for number, chunk in enumerate(chunks):
                each = gather_cases(target, drafter, chunk, shapes)
                gathered.append([reachable_cases(x, chunks.anchors_in(number)) for x in each])
                show(len(gathered), "chunks")
        for shape, parts in zip(shapes, zip(*gathered, strict=True), strict=True):
            name, cases = shape.model(sampled), jax.tree.map(lambda *x: np.concatenate(x), *parts)
            fitted, summary = with_model(fitted, name, cases)
            report("Fitted the scorer %s: %s", name, summary)
    return fitted
