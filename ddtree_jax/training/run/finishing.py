"""A run's last stage: fits the tree shapes of its best drafter, and measures the result."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.fitted_file import fitted_of, write_fitted
from ddtree_jax.drafters.loading import SHAPES_FILE, load_drafter, weights_checksum
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation.recorded import fitting
from ddtree_jax.evaluation.recorded.recorder import record
from ddtree_jax.evaluation.recorded.recording import RecordedAnswer
from ddtree_jax.evaluation.statistics import Rounds
from ddtree_jax.files.storage import digest, reserved
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target
from ddtree_jax.training.deadline import Deadline
from ddtree_jax.training.recipe import Recipe, flatten
from ddtree_jax.training.run import best, export, run_folder
from ddtree_jax.training.run.acceptance import held_out_rounds
from ddtree_jax.training.run.preparation import Data
from ddtree_jax.training.run.report import BUDGET, Report, default_rounds
from ddtree_jax.training.setup import custom_kind
from ddtree_jax.tree import NoiseAware
from ddtree_jax.tree.fitted import Fitted
from ddtree_jax.tree.ngrams import Counts

_FEWEST_PROMPTS, _MOST_PROMPTS = 4, 64
_LONGEST_ANSWER = 128
_MOST_COUNTED = 30_000_000  # tokens, since counting holds them all in memory
# The time of what follows the last step, and that of fitting the shapes' weights, as multiples of
# the time that the baselines took.
_CLOSING_TIME, _FITTING_TIME = 0.8, 3.0


def with_time_to_finish(deadline: Deadline, report: Report | None, fit: bool) -> Deadline:
    seconds = report.seconds if report else 0.0
    return deadline.leaving(_CLOSING_TIME * seconds, fit * _FITTING_TIME * seconds)


def finish(
    target: Target, run: Path, recipe: Recipe, data: Data, deadline: Deadline, fit: bool
) -> None:
    """Fits the shapes unless that has been done, and reports on the screen and on the card."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("the drafter is saved")
    folder, report, rounds = run / "drafter", Report.read(run), None
    prompts = _prompts_to_fit(data) if fit and _is_unfitted(run) else {}
    if not (prompts or report):
        return
    drafter = load_drafter(folder, target, kind=custom_kind(recipe.drafter))
    if prompts:
        has_time = deadline.has_time_for(_FITTING_TIME * report.seconds if report else 0.0)
        prompts = prompts if has_time else {}
        try:
            fitted, rounds = _fit(target, drafter, data, recipe, prompts, deadline)
            with reserved(folder / SHAPES_FILE):
                if not _is_unfitted(run):  # `ddtree fit` has been quicker.
                    rounds = None
                else:
                    write_fitted(folder / SHAPES_FILE, fitted, by_training=True)
        except InputError as error:
            rounds = None
            log.warning("the drafter is ready, but its shapes could not be fitted: %s", error)
        shapes = run_folder.shapes_in(folder)
        drafter = drafter.replace(metadata=dataclasses.replace(drafter.metadata, shapes=shapes))
    if report is None:
        return
    files = digest([weights_checksum(folder), (drafter.metadata.shapes or b"").hex()])
    if report.files != files:
        report = report.with_result(drafter, rounds or default_rounds(target, drafter, data), files)
        report.write(run)
    for sentence, is_warning in report.sentences():
        (log.warning if is_warning else log.info)("%s", sentence)
    if jax.process_index() == 0:
        record = best.best_of(run, recipe.steps).record
        taken = max((line["step"] for line in run_folder.read_metrics(run)), default=recipe.steps)
        recipe = dataclasses.replace(recipe, steps=taken)
        text = " ".join(sentence for sentence, _ in report.sentences())
        export.rewrite_card(folder, drafter, flatten(recipe), record, text)


def _is_unfitted(run: Path) -> bool:
    """Whether the run's drafter has no shapes, or only those that it started with."""
    return run_folder.shapes_in(run / "drafter") in (None, run_folder.first_shapes(run))


def _prompts_to_fit(data: Data) -> dict[int, list[int]]:
    """The held-out documents' prompts, by their places among them; none if they cannot be used."""
    documents = enumerate(data.corpus[number] for number in data.split.held_out[:_MOST_PROMPTS])
    prompts = {n: d.tokens[: d.is_answer.argmax()].tolist() for n, d in documents}
    prompts = {place: prompt for place, prompt in prompts.items() if prompt}
    if len(prompts) >= _FEWEST_PROMPTS and jax.process_count() == 1:
        return prompts
    few = f"with fewer than {_FEWEST_PROMPTS} held-out prompts"
    why = "on several hosts" if jax.process_count() > 1 else few
    log.info("Shapes are not fitted %s; `ddtree fit` gives the drafter better trees", why)
    return {}


def _with_corpus(drafter: Drafter, data: Data) -> Fitted:
    """The drafter's shapes, or else the usual first ones, with the corpus's n-grams counted."""
    first = np.flatnonzero(data.corpus.length.cumsum() <= _MOST_COUNTED)
    documents = (data.corpus[number] for number in np.intersect1d(first, data.split.trained))
    own, entries = fitted_of(drafter), fitting.DEFAULT_ENTRIES
    if own.counts:
        return fitting.with_networks(own.replace(counts=own.counts.grown(entries).plus(documents)))
    return fitting.starting_shapes(Counts.of(documents, entries), bool(drafter.metadata.shortlist))


def _fit(
    target: Target,
    drafter: Drafter,
    data: Data,
    recipe: Recipe,
    prompts: dict[int, list[int]],
    deadline: Deadline,
) -> tuple[Fitted, Rounds]:
    """The fitted shapes, and their rounds on the held-out answers.

    Weights that were fitted on an answer would overrate themselves there. So each half of the
    answers is measured with weights from the other half. If that is no gain, none are changed.
    Weights that were fitted before change only if the gain's whole 95% interval is positive,
    since fitting them on a few answers lowers tau on other text.
    """

    def rounds_of(fitted: Fitted, part: slice = slice(None)) -> Rounds:
        shape = NoiseAware(BUDGET, fitted=fitted)
        return held_out_rounds(target, drafter, data.held_out_batches(part), [shape])[0]

    def answers(temperature: float) -> Sequence[RecordedAnswer]:
        limit = min(recipe.corpus.max_new_tokens, _LONGEST_ANSWER)
        options: dict[str, Any] = {"max_new_tokens": limit, "temperature": temperature}
        return record(target, drafter, list(prompts.values()), **options).takes

    started, start = time.monotonic(), _with_corpus(drafter, data)
    unfitted = rounds_of(start)
    if not prompts:
        log.info("There was no time to fit the shapes' weights; `ddtree fit` may improve them")
        return start, unfitted
    greedy, half = answers(0.0), len(prompts) // 2
    middle = list(prompts)[half]
    crossed = Rounds(
        rounds_of(fitting.refit(target, drafter, greedy[half:], start), slice(middle)).rounds
        + rounds_of(
            fitting.refit(target, drafter, greedy[:half], start), slice(middle, None)
        ).rounds
    )
    gain, was_fitted = crossed.gain_over(unfitted), bool(fitted_of(drafter).counts)
    is_clear_gain = gain.low is not None and gain.low > 1
    if not (is_clear_gain if was_fitted else gain.value > 1):
        log.info("Counted the corpus's n-grams. Fitting the shapes' weights gave no clear gain")
        return start, unfitted
    # Sampling and fitting on the samples take about as long again.
    sampled = answers(1.0) if deadline.has_time_for(time.monotonic() - started) else ()
    if not sampled:
        log.info("There was no time to fit the shapes for sampling; `ddtree fit` does that")
    return fitting.refit(target, drafter, [*greedy, *sampled], start, log.info), crossed
