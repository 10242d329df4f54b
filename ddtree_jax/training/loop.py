"""The training loop: from prompts to a drafter, in a run that can be stopped and resumed."""

import contextlib
import dataclasses
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax.experimental import multihost_utils

from ddtree_jax.drafters import Drafter
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation.writers import locked
from ddtree_jax.files.storage import digest, local_path
from ddtree_jax.progress import log, progress
from ddtree_jax.targets.dated import as_it_began
from ddtree_jax.targets.loading import load_target
from ddtree_jax.targets.target import Target
from ddtree_jax.text.prompt_files import stream_prompts
from ddtree_jax.training import migrations, setup
from ddtree_jax.training.data.answering import plan_shards, with_own_samples
from ddtree_jax.training.data.sources import read_sources
from ddtree_jax.training.deadline import Deadline, Pace, position_of
from ddtree_jax.training.recipe import Recipe
from ddtree_jax.training.run import best, run_folder
from ddtree_jax.training.run.checkpoints import Checkpoints
from ddtree_jax.training.run.finishing import finish, with_time_to_finish
from ddtree_jax.training.run.preparation import Data, prepare_data
from ddtree_jax.training.run.report import Report, measure_baselines, taus_of
from ddtree_jax.training.run.trackers import Track, require_trackers, tracking
from ddtree_jax.training.scoring.losses import Loss
from ddtree_jax.training.step import Metrics, TrainState

MAX_SKIPPED_STEPS = 8

_SHORT_STEPS_IN_A_ROW = 2


def train(
    recipe: Recipe,
    output: str | os.PathLike[str],
    *,
    mesh: tuple[int, int] = (1, 1),
    loss: Loss | None = None,
    trackers: Sequence[str] = (),
    minutes: float | None = None,
    fit: bool = True,
) -> Path:
    """Trains a drafter, or resumes from the last checkpoint in `output`.

    Args:
        recipe: The run's settings, from `read_recipe`.
        output: The run's folder.
        mesh: The sizes of the data axis, which shards the rows, and of the model axis, which shards
            the target.
        loss: A loss function to use in place of the recipe's.
        trackers: Which of `tensorboard` and `wandb` also get the metrics.
        minutes: A time limit. The run ends after about this time, with fewer prompts and steps
            if it must. The learning rate still goes through its whole schedule.
        fit: Whether to end by fitting the drafter's tree shapes on the held-out prompts.

    Returns:
        The folder of the drafter that did best on the held-out answers.
    """
    run, deadline = local_path(output), Deadline.after(minutes)
    for folder in filter(None, (recipe.corpus.folder, recipe.corpus.features_folder)):
        local_path(folder)
    if not recipe.prompts:
        raise InputError("there is nothing to train on; give --prompts FILE")
    setup.check_rows(recipe, mesh)
    packages = require_trackers(trackers)
    files = [stream_prompts(path, recipe.field) for path in recipe.prompts]
    prompt_digests = migrations.PromptDigests(recipe.field)
    rows = map(prompt_digests.add, itertools.chain(*files))
    log.debug("Loading %s", recipe.target)
    target = load_target(recipe.target, mesh=mesh, kind=recipe.target_kind)
    target = as_it_began(target, Path(recipe.corpus.folder or run))
    skeleton = _skeleton(target, recipe, run)
    sources = with_own_samples(read_sources(target, rows, recipe.corpus, recipe.batch.row_length))
    optimiser = setup.make_optimiser(recipe.optimiser, recipe.steps)
    objective = setup.make_objective(recipe, target)
    objective = dataclasses.replace(objective, loss=loss or objective.loss)
    objectives = setup.for_each_block_size(objective, skeleton, recipe.batch.short_block)
    setup.abstract_state(skeleton, optimiser, target.mesh)  # refuses what cannot be trained
    own_loss = objective.loss if loss or recipe.loss.function else None

    with locked(run):
        tokens = digest(plan_shards(sources))
        settings = run_folder.claim_run(run, recipe, target, tokens, type(skeleton), own_loss)
        prompt_digests.check(run)
        answering_model = _answering_model(target, recipe)
        data = prepare_data(answering_model, skeleton.config, recipe, sources, run, deadline)
        skeleton = setup.with_shortlist(target, skeleton, recipe, data.corpus.counts)
        skeleton = setup.with_window(skeleton, recipe, data.corpus.length)
        run_folder.describe_run(run, settings, skeleton)
        abstract = setup.abstract_state(skeleton, optimiser, target.mesh)
        with contextlib.closing(Checkpoints(run, settings, is_writer=True)) as checkpoints:
            if done := max(checkpoints.steps, default=0):
                log.info("Going on from step %d of %d", done, recipe.steps)
                state, report = checkpoints.load(done, abstract), Report.read(run)
            else:
                state, report = _begin(target, skeleton, recipe, optimiser, data, run)
            deadline = with_time_to_finish(deadline, report, fit)
            programs = [setup.compiled_step(target, abstract, optimiser, o) for o in objectives]
            program_cycle = [programs[0], *programs[1:] * _SHORT_STEPS_IN_A_ROW]
            position = max(done, position_of(state.optimiser_state))
            pace = Pace(position, recipe.steps, deadline, len(programs))
            with tracking(packages, run, recipe, done) as track:
                _take_steps(
                    target, state, program_cycle, pace, data, recipe, run, checkpoints, done, track
                )
            _repair_drafter(target, abstract, recipe, run, checkpoints)
        finish(target, run, recipe, data, deadline, fit)
    return run / "drafter"


def _skeleton(target: Target, recipe: Recipe, run: Path) -> Drafter:
    """The drafter's structure, without weights.

    A run that has a checkpoint uses its stored config, so it resumes even if the drafter that it
    started from has changed or gone.
    """
    if recipe.drafter.start_from is not None and any(run.glob("checkpoints/[0-9]*")):
        with contextlib.suppress(InputError):
            return run_folder.stored_skeleton(run, setup.custom_kind(recipe.drafter), target.mesh)
    layers = run_folder.begun_feature_layers(run, recipe)
    return setup.drafter_skeleton(target, recipe.drafter, recipe.corpus.thinking, layers)


def _begin(
    target: Target,
    skeleton: Drafter,
    recipe: Recipe,
    optimiser: optax.GradientTransformation,
    data: Data,
    run: Path,
) -> tuple[TrainState, Report | None]:
    """The state at step 0, and the baselines that the run will be compared with."""
    start = setup.load_start(target, recipe.drafter)
    drafter = setup.first_drafter(target, skeleton, start, recipe.seed, data.corpus.counts)
    batch = data.place(data.batches[0])
    state = setup.first_state(target, drafter, start is None, optimiser, batch)
    run_folder.keep_first_shapes(run, start)
    if not len(data.split.held_out):
        return state, None
    report = measure_baselines(target, state.drafter, start, data)
    report.write(run)
    return state, report


def _answering_model(target: Target, recipe: Recipe) -> Target:
    """The model that writes the corpus: the target, or a quantised copy of it."""
    if recipe.corpus.weights is None:
        return target
    return load_target(
        recipe.target,
        mesh=target.mesh.devices.shape,
        weights=recipe.corpus.weights,
        kind=target.kind,
    )


def _take_steps(
    target: Target,
    state: TrainState,
    program_cycle: Sequence[Callable[..., tuple[TrainState, Metrics]]],
    pace: Pace,
    data: Data,
    recipe: Recipe,
    run: Path,
    checkpoints: Checkpoints,
    done: int,
    track: Track,
) -> None:
    run_folder.rewind_metrics(run, done)
    so_far = best.best_of(run, done)
    highest = so_far.tau if so_far.record["step"] > data.tau_inflated_until else 0.0
    skipped, tau = 0, ""
    log.debug("Compiling the step")
    bar, report = progress("Training", done + pace.steps_left, done), Report.read(run)
    with _deferred_signals() as interrupted, bar as show:
        started = time.perf_counter()
        for step, batch in enumerate(data.from_step(done, recipe.steps), done + 1):
            if pace.has_ended:
                break
            state = state.replace(optimiser_state=pace.advance(state.optimiser_state))
            program = program_cycle[(step - 1) % len(program_cycle)]
            done_share = np.float32((pace.position - 1) / recipe.steps)
            state, metrics = program(target, state, batch, progress=done_share)
            metrics = jax.device_get(metrics)
            record = _record(step, metrics, time.perf_counter() - started)
            skipped = 0 if metrics.finite else skipped + 1
            if skipped:
                record["skipped_documents"] = _report_skip(data, step, skipped)

            if (last := pace.has_ended) and step < recipe.steps:
                log.info("There was time for %d of %d steps", step, recipe.steps)
                recipe = dataclasses.replace(recipe, steps=step)  # for the model card
            if evaluating := last or step % recipe.evaluate_every == 0:
                record |= taus_of(target, state.drafter, data)
                if "tau_tree" in record:
                    tau = f", tau {record['tau_chain']:.2f} chain, {record['tau_tree']:.2f} tree"
                    log.info("Step %d%s", step, tau)
                if record.get("tau_tree", 0.0) >= highest:
                    highest = record.get("tau_tree", 0.0)
                    best.save_best(target, state.drafter, recipe, run, record)
            run_folder.append_metrics(run, record)
            track(record)
            if evaluating:
                run_folder.plot_metrics(run, report.first_taus if report else {})
            # The checkpoint comes last: whatever it makes a resumed run skip is already on disk.
            stopping = interrupted()
            if last or stopping or step % recipe.save_every == 0:
                checkpoints.save(step, state)
            if stopping and not last:
                log.info("Saved step %d; run the same command to go on", step)
                raise KeyboardInterrupt
            rate = record["tokens_per_second"]
            show(step, f"loss {metrics.loss:.3f}, {rate:.0f} tokens/s{tau}", step + pace.steps_left)
            started = time.perf_counter()


def _record(step: int, metrics: Metrics, seconds: float) -> dict[str, Any]:
    return {
        "step": step,
        "loss": float(metrics.loss) if metrics.finite else None,
        "accuracy": [round(float(share), 4) for share in metrics.accuracy],
        "gradient_norm": float(metrics.gradient_norm) if metrics.finite else None,
        "tokens_per_second": round(int(metrics.labels) / seconds, 1),
    }


def _report_skip(data: Data, step: int, in_a_row: int) -> list[int]:
    documents = sorted({d for row in data.batches.documents(step - 1) for d in row})
    log.warning("skipped step %d, which is not finite; it holds documents %s", step, documents)
    if in_a_row == MAX_SKIPPED_STEPS:
        raise InputError(
            f"{in_a_row} steps in a row were not finite, and changed no weight; train into a new "
            'folder with a lower optimiser.learning_rate, or with optimiser.dtype = "float32"'
        )
    return documents


def _repair_drafter(
    target: Target, abstract: TrainState, recipe: Recipe, run: Path, checkpoints: Checkpoints
) -> None:
    """Rewrites a damaged best drafter from its checkpoint, or from the latest if that is gone."""
    chosen, step = best.best_of(run, recipe.steps), 0
    if jax.process_index() == 0 and not best.is_whole(run, chosen, type(abstract.weights)):
        kept = checkpoints.steps
        step = chosen.record["step"] if chosen.record["step"] in kept else kept[-1]
    if jax.process_count() > 1:
        step = int(multihost_utils.broadcast_one_to_all(np.array(step)))
    if step:
        log.warning("writing %s again from step %d, since it is damaged", run / "drafter", step)
        records = {record["step"]: record for record in run_folder.read_metrics(run)}
        drafter = checkpoints.load(step, abstract).drafter
        with best.keeping_shapes(run, step == chosen.record["step"]):
            best.save_best(target, drafter, recipe, run, records.get(step, {"step": step}))


@contextlib.contextmanager
def _deferred_signals() -> Iterator[Callable[[], bool]]:
    """Defers Ctrl-C and SIGTERM, and yields a function that says if any process has had one.

    A second signal acts at once.
    """
    received = threading.Event()
    in_charge = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_charge else ()

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def defer(*_: Any) -> None:
        received.set()
        restore()

    def anywhere() -> bool:
        if jax.process_count() == 1:
            return received.is_set()
        return bool(multihost_utils.process_allgather(np.array(received.is_set())).any())

    handlers = {number: signal.signal(number, defer) for number in numbers}
    try:
        yield anywhere
    finally:
        restore()
