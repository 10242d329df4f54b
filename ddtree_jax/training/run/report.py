"""Says whether a run was worth it: its drafter against its own start and against `lookup`."""

import dataclasses
import time
from pathlib import Path
from typing import Self

import jax

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.loading import load_drafter
from ddtree_jax.drafters.tree_choice import default_shape, name_in_use
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation.statistics import Rounds
from ddtree_jax.files.storage import read_json, write_json
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target
from ddtree_jax.training.run.acceptance import held_out_rounds
from ddtree_jax.training.run.preparation import Data
from ddtree_jax.tree import BestFirst, Chain

BUDGET = 15

_FILE, _VERSION = "report.json", 1
_SHAPES = {"tau_chain": Chain(), "tau_tree": BestFirst(BUDGET)}


@dataclasses.dataclass(frozen=True)
class Report:
    """The rounds that three drafters commit on the held-out answers, each under its default shape.

    Attributes:
        start, lookup, result: For each answer, the tokens in each round. The result is None until
            the run has ended.
        first_taus: `tau_chain` and `tau_tree` at step 0.
        seconds: How long the baselines took, from which the run's last stages are timed.
        shape, files: The result's shape, and a digest of the files that it was measured with.
    """

    start: list[list[int]]
    lookup: list[list[int]]
    first_taus: dict[str, float]
    seconds: float
    result: list[list[int]] | None = None
    shape: str = ""
    files: str = ""

    @classmethod
    def read(cls, run: Path) -> Self | None:
        """None if nothing is held out, or if an earlier release began the run."""
        if not (path := run / _FILE).exists():
            return None
        try:
            stored = read_json(path)
            if stored.pop("version") == _VERSION:
                return cls(**stored)
        except (InputError, KeyError, TypeError):
            pass
        log.warning("%s is damaged, so the run is not compared with its start", path)
        return None

    def write(self, run: Path) -> None:
        if jax.process_index() == 0:
            write_json(run / _FILE, {"version": _VERSION, **vars(self)})

    def with_result(self, drafter: Drafter, rounds: Rounds, files: str) -> Self:
        shape = name_in_use(default_shape(drafter)(), sampled=False)
        return dataclasses.replace(self, result=rounds.rounds, shape=shape, files=files)

    def sentences(self) -> list[tuple[str, bool]]:
        """What the result shows, and for each sentence whether it is a warning."""
        result = Rounds(self.result or [])
        opening = (
            f"Tau on {len(result.rounds)} held-out answers is {result.tau:.2f} at budget {BUDGET} "
            f"under `{self.shape}`, the shape that decoding will use."
        )
        found = [(opening, False)]
        for name, rounds in (("its start", self.start), ("`lookup`", self.lookup)):
            gain = result.gain_over(Rounds(rounds)).minus(1)
            verdict = "better" if gain.low is not None and gain.low > 0 else "not clearly better"
            verdict = verdict if gain.value > 0 else "no better"
            comparison = f"The drafter is {verdict} than {name}, which has {Rounds(rounds).tau:.2f}"
            found.append((f"{comparison}: {gain:+.0%}.", verdict != "better"))
        return found


def taus_of(target: Target, drafter: Drafter, data: Data) -> dict[str, float]:
    """The `tau_chain` and `tau_tree` of a drafter in training; nothing if nothing is held out."""
    return {name: rounds.tau for name, rounds in _plain_rounds(target, drafter, data).items()}


def _plain_rounds(target: Target, drafter: Drafter, data: Data) -> dict[str, Rounds]:
    if not len(data.split.held_out):
        return {}
    drafter = drafter.for_decoding(target).astype(target.dtype)
    found = held_out_rounds(target, drafter, data.held_out_batches(), _SHAPES.values())
    return dict(zip(_SHAPES, found, strict=True))


def default_rounds(target: Target, drafter: Drafter, data: Data) -> Rounds:
    """The rounds of the shape that decoding would choose for the drafter."""
    shape = default_shape(drafter)(BUDGET)
    return held_out_rounds(target, drafter, data.held_out_batches(), [shape])[0]


def measure_baselines(target: Target, first: Drafter, start: Drafter | None, data: Data) -> Report:
    """Measures step 0 and `lookup`.

    Args:
        first, start: The drafter in training at step 0, and the one that it was loaded from.
    """
    started, plain = time.monotonic(), _plain_rounds(target, first, data)
    before = plain["tau_tree"] if start is None else default_rounds(target, start, data)
    lookup = default_rounds(target, load_drafter("lookup", target), data)
    taus = {name: rounds.tau for name, rounds in plain.items()}
    own = "" if start is None else f", {before.tau:.2f} with its own shape"
    log.info(
        "Step 0, tau %.2f chain, %.2f tree%s; lookup has %.2f", *taus.values(), own, lookup.tau
    )
    return Report(before.rounds, lookup.rounds, taus, time.monotonic() - started)
