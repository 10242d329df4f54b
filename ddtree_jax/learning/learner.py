"""Decides when to train and when to try the result, and which drafter an engine should use.

The work comes in short pieces, on the engine's own thread and between its steps.
"""

import dataclasses
import os
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.kinds import is_trainable
from ddtree_jax.drafters.tree_choice import TreeChoice, prepare_shape
from ddtree_jax.engine.in_flight import InFlight
from ddtree_jax.engine.models import is_same_structure
from ddtree_jax.errors import InputError
from ddtree_jax.learning import trials
from ddtree_jax.learning.folder import Folder, Progress
from ddtree_jax.learning.student import Student, new_student
from ddtree_jax.learning.traffic import HELD_OUT_ANSWERS, Features, Traffic, blank_answer
from ddtree_jax.ops.mesh import bytes_on_each_device
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target
from ddtree_jax.training.data.features import training_layers
from ddtree_jax.tree import NGram, Shape
from ddtree_jax.tree.noise import Noise

# A trial costs as much as several steps, so trials grow rarer: each follows half as many steps as
# all before it.
_FEWEST_STEPS, _MOST_STEPS = 32, 256
_MOST_TRIALS_KEPT = 1000
_WORST_SHARE = 0.9  # A candidate that falls below this share of the drafter in use has gone astray.
_MOST_SECONDS_SAVED = 2.0
# A drafter that began with random weights gains most from its first steps, so they get more time.
_USUAL_SHARE, _EARLY_SHARE, _EARLY_STEPS = 1 / 8, 1 / 3, 256

Prepared = tuple[Drafter, Shape]


class Learner:
    """Trains a drafter on an engine's answers.

    Attributes:
        serving: The drafter that the engine should use.
        successor: A drafter with the structure of those that it will learn, if `serving` has
            another. They then need other programs.
        layers: The target's layers whose outputs it reads.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        target: Target,
        given: Drafter | None,
        choice: TreeChoice,
        share: float | None,
    ) -> None:
        if given is None or choice is None:
            raise InputError("plain decoding has no drafter to train; give one, such as lookup")
        if not (share is None or (isinstance(share, int | float) and 0 <= share < 1)):
            raise InputError(f"the share of learning cannot be {share!r}; use 0 to less than 1")
        if jax.process_count() > 1:
            raise InputError("an engine on several hosts cannot learn; use `ddtree train`")
        self._target, self._choice, self._share = target, choice, share
        prepare_shape(target, given, choice)  # It refuses a bad pair before anything is written.
        self._folder = Folder(folder, target)
        if found := self._folder.read(target, given):
            start, self._progress = found
            log.info("Going on from the drafter in %s", self._folder.path)
        else:
            start = given if is_trainable(given) else new_student(target)
            self._progress = Progress(is_new=start is not given, serves=start is given)
            self._folder.begin(start, self._progress)
        self.serving = start if self._progress.serves else given
        own = training_layers(start.config.feature_layers, target.config.depth)
        self.layers = (*own, *(n for n in self.serving.config.feature_layers if n not in own))
        self._traffic = Traffic(self._progress.seen)
        self._student = Student(target, start, self._progress.is_new, self._progress.steps)
        first = self._student.drafter(target)
        is_alike = is_same_structure(self._prepared(self.serving), self._prepared(first))
        self.successor = None if is_alike else first
        self._latest, self._has_just_trained = self._prepared(self.serving), False
        self._trial: Iterator[Hashable] | None = None
        self._first_steps = self._steps_at_trial = self._student.steps
        self._answers_at_trial = self._trials = 0
        self._credit, self._has_stopped = 0.0, False
        self._compiled: set[Hashable] = set()

    def observe(self, request: InFlight, read: Callable[[int, int], Features]) -> None:
        """Takes a finished request. `read` gives its features for a span of positions."""
        if not self._has_stopped:
            started = time.perf_counter()
            self._traffic.add(request, read)
            self._credit -= time.perf_counter() - started

    def change_target(self, target: Target) -> None:
        """Forgets the old target's features. The drafter and the counts stay, and adapt."""
        self._target, self._traffic, self._trial = target, Traffic(self._traffic.seen), None
        self._latest, self._answers_at_trial = self._prepared(self.serving), 0

    def warm_up(self) -> None:
        answer = blank_answer(len(self.layers), self._target.config.hidden_size)
        self._student.warm_up(self._target, answer)
        noise = Noise(jax.numpy.zeros((1, 2), np.uint32), jax.numpy.ones(1))
        for drafter, shape in map(self._prepared, filter(None, (self.serving, self.successor))):
            for each in (answer, answer._replace(noise=noise)):
                trials.committed(self._target, drafter, shape, each, self.layers)
                if isinstance(shape, NGram):
                    trials.evidence(self._target, drafter, shape, each, self.layers)

    def earn(self, seconds: float) -> None:
        """Notes that the engine has worked for so long."""
        is_early = self._progress.is_new and self._student.steps < _EARLY_STEPS
        default = _EARLY_SHARE if is_early else _USUAL_SHARE
        share = default if self._share is None else self._share
        self._credit = min(self._credit + seconds * share / (1 - share), _MOST_SECONDS_SAVED)

    def spend(self) -> None:
        """Works for as long as its share allows. A program's first call compiles, and is free."""
        while self._credit > 0:
            started = time.perf_counter()
            if not (piece := self.step()):
                return
            self._credit -= (time.perf_counter() - started) * (piece in self._compiled)
            self._compiled.add(piece)

    def step(self, is_last: bool = False) -> Hashable:
        """Does one piece of work, and returns a name for its program; None if there is none."""
        if not (self._has_stopped or self._folder.is_held):
            log.warning("another engine now learns in %s, so this one stops", self._folder.path)
            self._has_stopped = True
        if self._has_stopped:
            return None
        try:
            return self._next_piece(is_last)
        except (InputError, OSError, jax.errors.JaxRuntimeError) as error:
            log.warning("learning has stopped, and decoding goes on: %s", error)
            self._has_stopped = True
            return None

    def finish(self) -> None:
        while self.step(is_last=True):
            pass
        if not (self._trials or self._has_stopped):
            log.warning(
                "nothing was learnt: that takes more than %d answers that %s has not had before",
                *(HELD_OUT_ANSWERS, self._folder.path),
            )

    def _next_piece(self, is_last: bool) -> Hashable:
        if self._trial and (piece := next(self._trial, None)):
            return piece
        traffic, steps = self._traffic, self._student.steps
        can_train = traffic.has_more_to_teach and not is_last
        wanted = np.clip(
            (self._steps_at_trial - self._first_steps) // 2, _FEWEST_STEPS, _MOST_STEPS
        )
        # Each trial has answers of its own, or some candidate would at last win by luck.
        is_fresh = traffic.arrived - self._answers_at_trial >= HELD_OUT_ANSWERS
        is_due = steps - self._steps_at_trial >= wanted or not can_train
        has_learnt = steps > self._steps_at_trial or traffic.uncounted
        self._trial = None
        if has_learnt and is_due and (is_fresh or is_last) and traffic.pieces:
            self._trial = self._try_student()
            return next(self._trial)
        (drafter, shape), is_its_turn = self._latest, self._has_just_trained or not can_train
        self._has_just_trained = False
        if traffic.released and isinstance(shape, NGram) and is_its_turn and not is_last:
            answer = traffic.released.pop()
            cases = trials.evidence(self._target, drafter, shape, answer, self.layers)
            self._student.add_evidence(shape.model(answer.noise is not None), cases)
            return "evidence", answer.noise is None
        if can_train:
            self._student.train(self._target, traffic)
            self._has_just_trained = True
            return "training"
        return None

    def _prepared(self, drafter: Drafter) -> Prepared:
        return prepare_shape(self._target, drafter, self._choice or "auto")

    def _try_student(self) -> Iterator[Hashable]:
        """Compares the student with the drafter in use, on answers that neither has learnt."""
        traffic, student, answers = self._traffic, self._student, list(self._traffic.held_out)
        new_answers = traffic.arrived - self._answers_at_trial
        self._steps_at_trial, self._answers_at_trial = student.steps, traffic.arrived
        self._trials += 1
        student.fit_shapes()
        yield "fitting"
        student.count(traffic)
        candidate, seen = student.drafter(self._target), tuple(traffic.seen)
        # The shapes are fitted on what the latest candidate makes of answers that are new to it.
        traffic.released.clear()
        pairs = self._prepared(self.serving), self._prepared(candidate)
        self._latest = pairs[1]
        yield "counting"
        lengths: tuple[list[int], ...] = ([], [])
        for (drafter, shape), found in zip(pairs, lengths, strict=True):
            for answer in answers:
                found += trials.committed(self._target, drafter, shape, answer, self.layers)
                yield "trial", drafter.kind, shape.name, answer.noise is None
        self._judge(candidate, pairs, [float(np.mean(x)) for x in lengths], new_answers, seen)
        yield "saving"

    def _judge(
        self,
        candidate: Drafter,
        pairs: tuple[Prepared, Prepared],
        taus: list[float],
        new_answers: int,
        seen: tuple[str, ...],
    ) -> None:
        """Takes the candidate if it would be faster, and saves the outcome."""
        # A round reads the weights of both models, so a larger drafter must commit more.
        sizes = [bytes_on_each_device((self._target, drafter)) for drafter, _ in pairs]
        gain, old = taus[1] / taus[0] * sizes[0] / sizes[1], self._progress
        is_taken, answers, steps = gain > 1, old.answers + new_answers, self._student.steps
        record: dict[str, Any] = {"answers": answers, "steps": steps, "taken": is_taken}
        record |= {"tau_in_use": round(taus[0], 3), "tau_candidate": round(taus[1], 3)}
        progress = dataclasses.replace(
            old, answers=answers, trials=(*old.trials, record)[-_MOST_TRIALS_KEPT:]
        )
        # A new drafter that does not serve yet is saved too, so that a later run goes on from it.
        if is_saved := is_taken or not old.serves:
            progress = dataclasses.replace(progress, serves=is_taken, steps=steps, seen=seen)
        self._folder.write(candidate if is_saved else None, progress)
        self._progress = progress
        verdict = (
            "taking it" if is_taken else f"keeping {'that' if old.serves else self.serving.kind}"
        )
        message = "After %d answers and %d steps, the learnt drafter has tau %.2f against %.2f: %s"
        log.info(message, answers, steps, taus[1], taus[0], verdict)
        if is_taken:
            self.serving, self.successor = candidate, None
        elif old.serves and gain < _WORST_SHARE:
            self._student.go_back_to(self.serving)
