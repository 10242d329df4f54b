"""Compares tree shapes, budgets and drafters on recorded answers, and times their rounds."""

import dataclasses
import html
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ddtree_jax import plots
from ddtree_jax.engine.engine import check_batch_size
from ddtree_jax.engine.policies import Sized
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation import tables
from ddtree_jax.evaluation.provenance import environment, models_identity
from ddtree_jax.evaluation.recorded.recorder import SAMPLING
from ddtree_jax.evaluation.recorded.replay import Budget, Outcome, Replay
from ddtree_jax.evaluation.recorded.timing import time_rounds
from ddtree_jax.evaluation.statistics import Estimate, repeated_share
from ddtree_jax.plots.charts import panel_title, short_names
from ddtree_jax.tree import Oracle, Shape

if TYPE_CHECKING:
    from pandas import DataFrame

ABLATION_VERSION = 2
BUDGETS = (3, 7, 15, 31, 63)
_ESTIMATES = ("tau", "gain", "drafter_gain")


class Cell(NamedTuple):
    """The answers to one data set at one temperature.

    Attributes:
        repeated: The share of their text that repeats itself.
        plain: The tokens per second of plain decoding, if rounds were timed.
    """

    dataset: str
    temperature: float
    answers: int
    repeated: float
    plain: float | None


class Setting(NamedTuple):
    """The result of one shape at one budget.

    Attributes:
        gain, drafter_gain: Its tau on the same answers, over that of the first shape at the same
            budget; and over that of the first drafter with the same shape and budget.
        round_seconds: The time of a round; None if it was not timed. The oracle never is.
    """

    outcome: Outcome
    gain: Estimate | None
    drafter_gain: Estimate | None
    round_seconds: float | None
    cell: Cell
    drafter: str

    @property
    def tokens_per_second(self) -> float | None:
        """The speed of one sequence: the replayed tau divided by the measured time of a round."""
        return self.round_seconds and self.outcome.tau / self.round_seconds

    @property
    def is_bound(self) -> bool:
        """Whether this is the oracle, an upper bound that no real shape reaches."""
        return isinstance(self.outcome.shape, Oracle)

    def as_row(self) -> dict[str, Any]:
        outcome, speed, plain = self.outcome, self.tokens_per_second, self.cell.plain
        is_sized = isinstance(outcome.budget, Sized)
        return {
            "dataset": self.cell.dataset,
            "temperature": self.cell.temperature,
            "drafter": self.drafter,
            "shape": outcome.shape.name,
            "budget": outcome.shape.budget,
            "sizing": str(outcome.budget) if is_sized else None,
            "nodes": outcome.nodes,
            "tau": outcome.tau_estimate(),
            "gain": self.gain,
            "drafter_gain": self.drafter_gain,
            "round_seconds": self.round_seconds,
            "tokens_per_second": speed,
            "speed_up": speed and plain and speed / plain,
        }


@dataclasses.dataclass(frozen=True, repr=False)
class Ablation:
    """The result of `ablate` or `sweep`. It prints as a table.

    Attributes:
        about: The versions, the hardware, the models and the settings.
    """

    settings: list[Setting]
    about: dict[str, Any]

    @classmethod
    def joined(cls, parts: Sequence["Ablation"]) -> "Ablation":
        """The ablations of several cells as one, with the settings that they all share."""
        first, *others = (part.about["settings"] for part in parts)
        shared = {key: x for key, x in first.items() if all(o.get(key) == x for o in others)}
        return cls(
            [s for part in parts for s in part.settings], parts[0].about | {"settings": shared}
        )

    @property
    def cells(self) -> list[Cell]:
        return list(dict.fromkeys(setting.cell for setting in self.settings))

    @property
    def plain(self) -> float | None:
        """The tokens per second of plain decoding in the first cell, if rounds were timed."""
        return self.cells[0].plain

    @property
    def repeated(self) -> float:
        """The share of the first cell's text that repeats itself."""
        return self.cells[0].repeated

    @property
    def best(self) -> Setting | None:
        """The fastest setting, or if untimed the one with the highest tau; never the oracle."""
        choices = (setting for setting in self.settings if not setting.is_bound)
        return max(choices, key=lambda s: s.tokens_per_second or s.outcome.tau, default=None)

    def to_pandas(self) -> "DataFrame":
        """A row for each setting, with the ends of each 95% interval in columns of their own."""
        return tables.tidy((setting.as_row() for setting in self.settings), _ESTIMATES)

    def table(self) -> "DataFrame":
        """The results as text, for `to_markdown` or `to_latex`."""
        first, short = self.settings[0], self._short_names
        rows: list[Any] = [s.as_row() | {"dataset": short[s.cell.dataset]} for s in self.settings]
        keys = {"dataset": "data set", "temperature": "temperature", "drafter": "drafter"}
        varied = [key for key in keys if len({row[key] for row in rows}) > 1]
        return tables.formatted(
            {keys[key]: tables.text(row[key], "g" * (key == "temperature")) for key in varied}
            | {
                "shape": row["shape"],
                "budget": row["sizing"] or str(row["budget"]),
                "nodes": tables.text(row["nodes"], ".1f"),
                "tau": tables.text(row["tau"]),
                f"over {first.outcome.shape.name}": tables.percent_over(row["gain"]),
                f"over the drafter {first.drafter}": tables.percent_over(row["drafter_gain"]),
                "round, ms": tables.text(
                    row["round_seconds"] and 1e3 * row["round_seconds"], ".1f"
                ),
                "tokens/s": tables.text(row["tokens_per_second"], ".1f"),
                "speed-up": tables.text(row["speed_up"]),
            }
            for row in rows
        )

    def verdict(self) -> str:
        """For each cell, a line that names its best setting."""
        return "\n".join(map(self._verdict_on, self.cells))

    def _verdict_on(self, cell: Cell) -> str:
        words = f"{self._title(cell)}: " * (len(self.cells) > 1)
        words += f"{cell.repeated:.1%} of the text repeats."
        if not (best := Ablation([s for s in self.settings if s.cell == cell], {}).best):
            return words
        name = f"{self._name(best)} at budget {best.outcome.budget}"
        speed = best.tokens_per_second
        if speed is None or cell.plain is None:
            return f"{words} Most tau: {name}, {best.outcome.tau:.2f}. Rounds were not timed."
        if speed <= cell.plain:
            return f"{words} Best: plain decoding, {cell.plain:.1f} tokens/s; then {name}."
        return f"{words} Best: {name}, {speed:.1f} tokens/s against {cell.plain:.1f} when plain."

    def _title(self, cell: Cell) -> str:
        return panel_title(self._short_names[cell.dataset], cell.temperature)

    @property
    def _short_names(self) -> dict[str, str]:
        return short_names(cell.dataset for cell in self.cells)

    def _name(self, setting: Setting) -> str:
        several = len({each.drafter for each in self.settings}) > 1
        return f"{setting.drafter}: " * several + setting.outcome.shape.name

    def plot(self, title: str | None = None) -> Any:
        """A matplotlib figure of tau, and of any speeds, against the mean nodes verified."""
        if len(self.cells) == 1:
            return plots.budget_curves({title or "": self.curves()})
        panels = {self._title(cell): self.curves(cell) for cell in self.cells}
        temperatures = len({cell.temperature for cell in self.cells})
        return plots.budget_curves(panels, temperatures if temperatures > 1 else None)

    def curves(self, cell: Cell | None = None) -> plots.Curves:
        """The points of one cell; by default, of the first."""
        cell, points = cell or self.cells[0], []
        for setting in (each for each in self.settings if each.cell == cell):
            outcome, (tau, low, high) = setting.outcome, setting.outcome.tau_estimate()
            place = (self._name(setting), outcome.shape.size, tau, setting.tokens_per_second)
            is_sized = isinstance(outcome.budget, Sized)
            points.append(plots.Point(*place, setting.is_bound, low, high, outcome.nodes, is_sized))
        return plots.Curves(points, cell.plain)

    def as_json(self) -> dict[str, Any]:
        rows = [
            {key: x._asdict() if isinstance(x, Estimate) else x for key, x in s.as_row().items()}
            for s in self.settings
        ]
        figures = {"plain_tokens_per_second": self.plain, "repeated": self.repeated, "rows": rows}
        cells = [cell._asdict() for cell in self.cells]
        return {"version": ABLATION_VERSION} | self.about | figures | {"cells": cells}

    def __repr__(self) -> str:
        return f"{tables.markdown(self.table())}\n\n{self.verdict()}"

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, self.verdict().splitlines()))
        return f"{self.table().to_html(index=False)}<p>{lines}</p>"


def ablate(
    replay: Replay,
    shapes: Iterable[Shape | str],
    budgets: Iterable[Budget] = BUDGETS,
    *,
    timed: bool = True,
    batch_size: int = 1,
    attention: str = "auto",
) -> Ablation:
    """Replays each shape at each budget, and times whole rounds of each in an engine.

    Args:
        replay, shapes, budgets, batch_size: As for `Replay.sweep`.
        timed: False skips the timing, which compiles a program for each shape and budget.
        attention: The attention implementation of the timed rounds.
    """
    options: dict[str, Any] = {"timed": timed, "batch_size": batch_size, "attention": attention}
    return ablate_several({replay.drafter.kind: replay}, shapes, budgets, "", **options)


def ablate_several(
    replays: Mapping[str, Replay],
    shapes: Iterable[Shape | str],
    budgets: Iterable[Budget],
    dataset: str,
    *,
    timed: bool,
    batch_size: int,
    attention: str,
) -> Ablation:
    """As `ablate`, for several drafters' replays of the same answers."""
    check_batch_size(batch_size)
    shapes, budgets = shapes if isinstance(shapes, str | Shape) else list(shapes), list(budgets)
    runs = [(name, x) for name, r in replays.items() for x in r.sweep(shapes, budgets, batch_size)]
    if not runs:
        raise InputError("there are no shapes to compare; give at least one")
    first_drafter, first_shape = runs[0][0], runs[0][1].shape.name
    target, answers = replays[first_drafter].target, replays[first_drafter].recording.takes
    plain, seconds = None, {}
    if timed:
        methods = {
            number: (replays[name].drafter, outcome.shape, outcome.budget)
            for number, (name, outcome) in enumerate(runs)
            if not isinstance(outcome.shape, Oracle)
        }
        step, rounds = time_rounds(target, answers, list(methods.values()), batch_size, attention)
        plain, seconds = 1 / step, dict(zip(methods, rounds, strict=True))

    typical = sorted(answers, key=lambda t: len(t.prompt_ids) + len(t.token_ids))[len(answers) // 2]
    repeated = repeated_share([answer.token_ids for answer in answers])
    cell = Cell(dataset, typical.temperature, len(answers), repeated, plain)
    known = {(name, x.shape.name, x.budget): x for name, x in reversed(runs)}

    def gain(outcome: Outcome, drafter: str, shape: str) -> Estimate | None:
        base = known.get((drafter, shape, outcome.budget), outcome)
        return None if base is outcome else outcome.gain_over(base)

    settings = []
    for number, (name, outcome) in enumerate(runs):
        gains = gain(outcome, name, first_shape), gain(outcome, first_drafter, outcome.shape.name)
        settings.append(Setting(outcome, *gains, seconds.get(number), cell, name))
    sampling = {key: typical.settings[key] for key in SAMPLING if key in typical.settings}
    sampling.pop("sample", None)  # It differs between the answers.
    names = {"target": target.name, "drafter": ", ".join(replays)}
    names["data_set"] = short_names([dataset])[dataset]
    about = {
        "environment": environment(target),
        "models": models_identity(target, replays[first_drafter].drafter),
        "settings": names | sampling | {"answers": len(answers), "batch_size": batch_size},
    }
    return Ablation(settings, about)
