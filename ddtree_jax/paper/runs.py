"""Reads the stored results of `eval`, `ablate` and a load test into one form."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ddtree_jax.errors import InputError
from ddtree_jax.evaluation.live.experiment import PLAIN, Experiment, label_of
from ddtree_jax.evaluation.live.report import RESULTS_VERSION
from ddtree_jax.evaluation.recorded.ablation import ABLATION_VERSION
from ddtree_jax.evaluation.statistics import Estimate
from ddtree_jax.settings import defaults

LOAD_VERSION = 1

Kind = Literal["eval", "ablate", "load"]

KEYS: dict[Kind, tuple[str, ...]] = {
    "eval": ("data set", "temperature", "method"),
    "ablate": ("data set", "temperature", "drafter", "shape", "budget"),
    "load": ("concurrency", "method"),
}
TAU, SPEED, SPEED_UP = "tau", "tokens/s", "speed-up"
NODES, GAIN, DRAFTER_GAIN = "nodes", "tau over the first", "tau over the first drafter"
PER_TOKEN, FIRST_TOKEN = "ms per token", "first token, s"
COLUMNS = (NODES, TAU, GAIN, DRAFTER_GAIN, SPEED, SPEED_UP, PER_TOKEN, FIRST_TOKEN)

# These appear in the table's rows, or are not settings.
_NOT_IN_A_CAPTION = (
    *("datasets", "methods", "budgets", "temperatures", "drafters", "count"),
    "prompts",  # a digest
)
# A caption states a setting, or an entry of `models`, only if it differs from this usual value.
_USUAL = defaults(Experiment) | {"sample": 0, "weights": "exact", "repetition_penalty": 1}
_ALWAYS_STATED = ("target", "batch_size", "temperature", "answers")


@dataclasses.dataclass(frozen=True)
class Run:
    """The results of one stored run.

    Attributes:
        settings: The settings that its caption states.
        rows: The measurements by name, for each value of the kind's `KEYS`.
    """

    label: str
    kind: Kind
    settings: dict[str, str]
    rows: dict[tuple[Any, ...], dict[str, Estimate]]

    def with_methods(self, methods: Sequence[str]) -> "Run":
        """The rows of these methods, in their order. An ablation has none, and stays whole."""
        if KEYS[self.kind][-1] != "method":
            return self
        known = list(dict.fromkeys(key[-1] for key in self.rows))
        if missing := [method for method in methods if method not in known]:
            raise InputError(
                f"{self.label} has no method {missing[0]!r}; use {', '.join(map(repr, known))}"
            )
        rows = {
            key: row for method in methods for key, row in self.rows.items() if key[-1] == method
        }
        return dataclasses.replace(self, rows=rows)


class _Parsed(NamedTuple):
    settings: Mapping[str, Any]
    rows: dict[tuple[Any, ...], dict[str, Estimate | None]]


def read_run(path: Path, label: str) -> Run:
    """Reads a file of results, or a folder's `results.json`."""
    file = path / "results.json" if path.is_dir() else path
    try:
        stored = json.loads(file.read_bytes())
    except OSError as error:
        cure = "let `ddtree eval` finish" if path.is_dir() else "check the path"
        raise InputError(f"cannot read {file}: {error.strerror}; {cure}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON ({error}); restore the file") from error
    not_results = InputError(
        f"{file} holds no whole results of eval, ablate or a load test; check it"
    )
    try:
        stored = _from_list(stored) if isinstance(stored, list) else stored
        kind, newest, reader = next(each for key, each in _READERS.items() if key in stored)
        if stored["version"] > newest:
            raise InputError(
                f"{file} has format {stored['version']}, and this release reads formats up to "
                f"{newest}; upgrade ddtree-jax"
            )
        settings, rows = reader(stored)
        stated = _caption_settings(
            settings, stored.get("models", {}), stored.get("environment", {})
        )
    except InputError:
        raise
    except (StopIteration, LookupError, TypeError, ValueError, AttributeError) as error:
        raise not_results from error
    if not rows:
        raise not_results
    known = {key: {n: x for n, x in row.items() if x is not None} for key, row in rows.items()}
    return Run(label, kind, stated, known)


def _caption_settings(
    settings: Mapping[str, Any], models: Mapping[str, str], environment: Mapping[str, str]
) -> dict[str, str]:
    # An ablation of format 1 knows its models only by their digests.
    names = {key: models[key] for key in ("target", "drafter") if key in models}
    arithmetic = {key: models[key] for key in ("dtype", "weights") if key in models}
    machine = {key: environment[key] for key in ("hardware", "jax") if key in environment}
    given = (settings if "target" in settings else names | dict(settings)).items()
    return {
        key.replace("_", " "): f"{value:g}" if isinstance(value, float) else str(value)
        for key, value in (dict(given) | arithmetic | machine).items()
        if key in _ALWAYS_STATED or (value and value != _USUAL.get(key))
        if key not in _NOT_IN_A_CAPTION
    }


def _estimate(stored: Any, scale: float = 1.0) -> Estimate | None:
    """Parses a number, or an object with `value`, `low` and `high`, and scales it."""
    if stored is None:
        return None
    given = Estimate(**stored) if isinstance(stored, Mapping) else Estimate(stored)
    if not math.isfinite(given.value):
        raise ValueError("not finite")
    if given.low is None or given.high is None:
        return Estimate(scale * given.value)
    return Estimate(scale * given.value, scale * given.low, scale * given.high)


def _evaluation(stored: Mapping[str, Any]) -> _Parsed:
    rows = {}
    for row in stored["results"]:
        is_plain = row["shape"] == PLAIN
        method = PLAIN if is_plain else label_of(row.get("drafter"), row["shape"], row["budget"])
        rows[str(row["dataset"]), float(row["temperature"]), method] = {
            NODES: None if is_plain else _estimate(row.get("nodes", row["budget"])),
            TAU: None if is_plain else _estimate(row["tau"]),
            GAIN: _estimate(row.get("gain")),
            DRAFTER_GAIN: _estimate(row.get("drafter_gain")),
            SPEED: _estimate(row["tokens_per_second"]),
            SPEED_UP: None if is_plain else _estimate(row["speed_up"]),
        }
    experiment, results = stored["experiment"], stored["results"]
    counts = sorted({row["answers"] for row in results})
    answers = " to ".join(dict.fromkeys(map(str, counts[:1] + counts[-1:])))
    drafter = experiment["drafter"] or (not experiment.get("drafters") and "the default")
    more = {"drafter": drafter, "answers for each data set": answers}
    return _Parsed(experiment | more | {"lossy": any(row["lossy"] for row in results)}, rows)


def _ablation(stored: Mapping[str, Any]) -> _Parsed:
    # Format 1 had one cell, and verified a whole budget in every round.
    only = {"dataset": "", "temperature": stored["settings"].get("temperature", 0)}
    rows: dict[tuple[Any, ...], dict[str, Estimate | None]] = {}
    for cell in stored.get("cells") or [only | {"plain": stored["plain_tokens_per_second"]}]:
        where, plain = (str(cell["dataset"]), float(cell["temperature"])), cell["plain"]
        rows |= {(*where, "", PLAIN, 0): {SPEED: _estimate(plain)}} if plain else {}
        for row in (only | each for each in stored["rows"]):
            if (row["dataset"], row["temperature"]) != where:
                continue
            figures = {
                NODES: _estimate(row.get("nodes", row["budget"])),
                TAU: _estimate(row["tau"]),
            }
            figures[GAIN] = _estimate(row.get("gain"))
            figures[DRAFTER_GAIN] = _estimate(row.get("drafter_gain"))
            if plain and row["tokens_per_second"]:
                rounds_a_second = row["tokens_per_second"] / row["tau"]["value"]
                figures[SPEED] = _estimate(row["tau"], rounds_a_second)
                figures[SPEED_UP] = _estimate(row["tau"], rounds_a_second / plain)
            drafter = row["drafter"] if any(x.get("drafter_gain") for x in stored["rows"]) else ""
            budget = row.get("sizing") or int(row["budget"])
            rows[*where, str(drafter), str(row["shape"]), budget] = figures
    return _Parsed(stored["settings"], rows)


def _load(stored: Mapping[str, Any]) -> _Parsed:
    rows = {
        (int(row["concurrency"]), str(row["method"])): {
            SPEED: _estimate(row["tokens_per_second"]),
            PER_TOKEN: _estimate(row["seconds_per_token"], 1e3),
            FIRST_TOKEN: _estimate(row.get("first_token_seconds")),
        }
        for row in sorted(stored["load"], key=lambda row: row["concurrency"])
    }
    return _Parsed(stored.get("settings", {}), rows)


def _from_list(rows: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Converts the results of a load test that called the engine directly, and kept medians."""
    load = [
        {
            "concurrency": row["batch"],
            "method": row["policy"],
            "tokens_per_second": row["overall"],
            "seconds_per_token": row["between_tokens"][0],
            "first_token_seconds": row["first_token"][0],
        }
        for row in rows
    ]
    return {"version": 1, "settings": {"through": "no server", "times": "medians"}, "load": load}


_READERS: dict[str, tuple[Kind, int, Any]] = {
    "results": ("eval", RESULTS_VERSION, _evaluation),
    "rows": ("ablate", ABLATION_VERSION, _ablation),
    "load": ("load", LOAD_VERSION, _load),
}
