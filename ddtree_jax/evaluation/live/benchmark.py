"""Runs an experiment by live decoding.

The unit of work is a few prompts of one data set at one temperature. Every method answers them in
turn, so that a drift in the machine's speed affects all alike, and then the unit is saved. A run
that was killed resumes at the first unit that is missing.

Each unit is stored with a digest of what its models read. A unit that lacks one is kept only if its
answers come out the same today.
"""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ddtree_jax.decode.rules import Rule
from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.tree_choice import prepare_shape
from ddtree_jax.engine.engine import Engine
from ddtree_jax.engine.generation import copy_numbers, later_sample, updates
from ddtree_jax.engine.reply import Reply
from ddtree_jax.engine.request import Request, prepare
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation import migrations
from ddtree_jax.evaluation.data_sets import Conversation, read_data_set
from ddtree_jax.evaluation.live.experiment import PLAIN, Experiment
from ddtree_jax.evaluation.live.parts import Parts
from ddtree_jax.evaluation.live.report import MeasuredAnswer, Report, summarise
from ddtree_jax.evaluation.provenance import (
    environment,
    inputs_identity,
    models_identity,
    shapes_identity,
)
from ddtree_jax.evaluation.stages import midway, time_stages
from ddtree_jax.evaluation.writers import locked
from ddtree_jax.files.code import load_named
from ddtree_jax.files.fingerprint import fingerprint
from ddtree_jax.files.storage import (
    digest,
    local_path,
    unused_name,
    write_atomically,
    write_json,
)
from ddtree_jax.progress import log, progress
from ddtree_jax.settings import defaults
from ddtree_jax.targets.dated import as_it_began
from ddtree_jax.targets.target import Target
from ddtree_jax.tree import Shape

# While these have their defaults they are left out of a default folder's name, so that folders from
# before they existed are still found.
_KEYS_ADDED_LATER = ("target_kind", "drafter_kind", "weights", "drafters", "rule")
_WARM_UP_TOKENS = 4
# With more requests than the batch size, most rounds run with a full batch.
_REQUESTS_PER_ROW = 4
_STORED_FIELDS = (
    *("token_ids", "rounds", "decode_seconds", "first_token_seconds"),
    *("shape", "attention", "budgets", "lossy"),
)


_Turn = tuple[Any, Sequence[str], int]  # a prompt, the later questions, and the copy's number


class _Row(NamedTuple):
    """A conversation, the tokens of its first prompt, and how many copies of it came before."""

    conversation: Conversation
    prompt_ids: tuple[int, ...]
    copy: int


class _Unit(NamedTuple):
    temperature: float
    source: str
    rows: Sequence[_Row]


def default_folder(experiment: Experiment) -> Path:
    """A folder named by a digest of the settings, so that the same command finds its results."""
    usual, settings = defaults(experiment), dataclasses.asdict(experiment)
    naming = {k: v for k, v in settings.items() if k not in _KEYS_ADDED_LATER or v != usual[k]}
    return Path("results") / digest(naming)


def evaluate(
    target: Target,
    drafter: Drafter | Mapping[str, Drafter],
    experiment: Experiment,
    folder: str | Path | None = None,
    *,
    rule: Rule | None = None,
) -> Report:
    """Measures what `folder` lacks, and writes `results.json` and `report.md` there.

    To compare several drafters, give them by name. `rule` is a verification rule of your own, for
    every method but plain decoding, in the place of the experiment's.

    A folder that holds results of other settings, models, code, prompts or hardware is refused.
    """
    folder = default_folder(experiment) if folder is None else local_path(folder)
    drafters = dict(drafter) if isinstance(drafter, Mapping) else {"": drafter}
    if not drafters:
        raise InputError("there are no drafters to compare; give at least one")
    if (size := experiment.block_size) is not None:
        drafters = {name: each.with_block_size(size) for name, each in drafters.items()}
    drafters = migrations.open_experiment(folder, drafters)
    target = as_it_began(target, folder)
    data = {s: read_data_set(s, experiment.count, experiment.field) for s in experiment.datasets}
    rows = {source: _rows(target, experiment, source, each) for source, each in data.items()}
    rule = rule or (load_named(experiment.rule) if experiment.rule else None)
    runner = _Runner(target, drafters, experiment, rule)
    shapes = [
        prepare_shape(target, drafters[m.drafter], m.shape)[1] for m in runner.methods if m.shape
    ]
    about: dict[str, Any] = {
        "environment": environment(target),
        "models": _identity(target, drafters) | {"shapes": shapes_identity(shapes)},
        "prompts": {source: digest(each) for source, each in data.items()},
    }
    inputs = _inputs(target, drafters, shapes)
    if rule:
        about["models"]["rule"] = fingerprint(rule)
    with locked(folder):
        _claim(folder, experiment, about, inputs, target, next(iter(drafters.values())), shapes)
        parts, units = Parts.of(folder), _units(experiment, rows)
        cells = _measure(runner, units, inputs, parts)
        stages = _stages(runner, experiment, data, cells, parts)
        groups: dict[str, list[tuple[int, ...]]] = {source: [] for source in data}
        for unit in units.values():
            if unit.temperature == experiment.temperatures[0]:
                groups[unit.source] += _prompt_of_each_answer(unit.rows)
        report = summarise(experiment, about, runner.methods, cells, stages, groups)
        write_json(folder / "results.json", report.as_json())
        write_atomically(folder / "report.md", f"{report}\n")
    return report


def _identity(target: Target, drafters: Mapping[str, Drafter]) -> dict[str, str]:
    return {
        f"{part} {name}".strip() if part.startswith("drafter") else part: value
        for name, drafter in drafters.items()
        for part, value in models_identity(target, drafter).items()
    }


def _inputs(
    target: Target, drafters: Mapping[str, Drafter], shapes: Sequence[Shape]
) -> dict[str, str]:
    """Digests of what decides the answers and their rounds, besides the weights and the prompts."""
    each = [inputs_identity(target, drafter) for drafter in drafters.values()]
    inputs = {key: " ".join(dict.fromkeys(one[key] for one in each)) for key in each[0]}
    codes = [fingerprint(kind) for kind in dict.fromkeys(map(type, shapes))]
    return inputs | {"version of the shapes' code": " ".join(filter(None, codes))}


def _units(experiment: Experiment, data: Mapping[str, Sequence[_Row]]) -> dict[str, _Unit]:
    """The units of work, by the names of their files."""
    size = experiment.batch_size * (1 if experiment.batch_size == 1 else _REQUESTS_PER_ROW)
    return {
        f"{t}-{d}-{at:05}.json": _Unit(temperature, source, rows[at : at + size])
        for t, temperature in enumerate(experiment.temperatures)
        for d, (source, rows) in enumerate(data.items())
        for at in range(0, len(rows), size)
    }


def _prompt_of_each_answer(rows: Sequence[_Row]) -> list[tuple[int, ...]]:
    """The first prompt of each answer's conversation, in a unit's order: turn by turn."""
    turns = [1 + len(row.conversation.follow_ups) for row in rows]
    pairs = list(zip(rows, turns, strict=True))
    return [row.prompt_ids for turn in range(max(turns)) for row, count in pairs if turn < count]


def _measure(
    runner: "_Runner", units: Mapping[str, _Unit], inputs: Mapping[str, str], parts: Parts
) -> dict[tuple[str, float], dict[str, list[MeasuredAnswer]]]:
    """Reads or measures every unit, and returns the answers by data set, temperature and method."""

    def parsed(unit: Mapping[str, Any]) -> dict[str, list[MeasuredAnswer]]:
        return {m.label: [MeasuredAnswer(**each) for each in unit[m.label]] for m in runner.methods}

    stored = {name: kept for name in units if (kept := parts.read(f"answers/{name}", parsed))}
    if stored:
        log.info("%s has %d of %d parts already", parts.folder, len(stored), len(units))
    aside = unused_name(parts.folder / "earlier")
    cells: dict[tuple[str, float], dict[str, list[MeasuredAnswer]]] = {}
    with progress("Decoding", len(units)) as show:
        for done, (name, unit) in enumerate(units.items(), 1):
            read = [(r.prompt_ids, r.copy, r.conversation.follow_ups) for r in unit.rows]
            note, answers = {"digest": digest([inputs, read])}, stored.get(name)
            noted = parts.read(f"inputs/{name}", dict) if answers else None
            if answers and not (noted == note if noted else runner.reproduces(unit, answers)):
                _set_aside_unit(parts, name, aside)
                answers = None
            if answers is None:
                (parts.folder / "inputs" / name).unlink(missing_ok=True)
                answers = parsed(parts.write(f"answers/{name}", runner.measure(unit, name)))
            if noted != note:
                parts.write(f"inputs/{name}", note)
                show(done, f"{unit.source}, temperature {unit.temperature:g}")
            cell = cells.setdefault((unit.source, unit.temperature), {})
            for label, each in answers.items():
                cell.setdefault(label, []).extend(each)
    return cells


def _set_aside_unit(parts: Parts, name: str, aside: Path) -> None:
    """Moves an outdated unit to `aside`, together with the report that was made from it."""
    if jax.process_index():
        return
    if not aside.exists():
        log.warning(
            "some stored answers are not those that their prompts get today, so they are measured "
            "again; the old results are in %s",
            aside,
        )
    parts.set_aside(["results.json", "report.md", f"answers/{name}"], aside)


def _stages(
    runner: "_Runner",
    experiment: Experiment,
    data: Mapping[str, Sequence[Conversation]],
    cells: Mapping[tuple[str, float], Mapping[str, Sequence[MeasuredAnswer]]],
    parts: Parts,
) -> dict[float, Any]:
    """The times of a round's stages, by temperature."""
    stages = {}
    for t, temperature in enumerate(experiment.temperatures):
        name, source = f"stages-{t}.json", experiment.datasets[0]
        first = cells[source, temperature][PLAIN][0].token_ids
        stages[temperature] = parts.read(name, dict) or parts.write(
            name, runner.stages(data[source][0].prompt, first, temperature)
        )
    return stages


def _claim(
    folder: Path,
    experiment: Experiment,
    about: dict[str, Any],
    inputs: Mapping[str, str],
    *models: Any,
) -> None:
    """Marks a new folder as this experiment's, or checks that an existing one is.

    The version of ddtree-jax is left out, so that an upgrade does not end a half-finished
    experiment.
    """
    versions = {k: v for k, v in about["environment"].items() if k != "ddtree-jax"}
    settings = dataclasses.asdict(experiment) | about | {"environment": versions} | dict(inputs)
    migrations.claim_experiment(folder, settings, inputs, defaults(experiment), *models)


def _rows(
    target: Target, experiment: Experiment, source: str, conversations: Sequence[Conversation]
) -> list[_Row]:
    """Tokenises and checks every prompt, so that a bad one is found before hours are spent."""
    prompts = []
    for number, conversation in enumerate(conversations, 1):
        try:
            prompts.append(prepare(target, experiment.request(conversation.prompt, 0.0)).prompt_ids)
        except InputError as error:
            raise InputError(f"{source}, prompt {number}: {error}") from error
    return list(map(_Row, conversations, prompts, copy_numbers(prompts)))


class _Runner:
    """Keeps an engine for each method, so that each is compiled and warmed up once."""

    def __init__(
        self,
        target: Target,
        drafters: Mapping[str, Drafter],
        experiment: Experiment,
        rule: Rule | None,
    ) -> None:
        self._target, self._drafters, self._experiment = target, drafters, experiment
        self.methods = experiment.contenders(drafters)
        options: dict[str, Any] = {
            "batch_size": experiment.batch_size,
            "attention": experiment.attention,
            "prefix_cache_bytes": 0,  # Or a first token's time would depend on the prompts' order.
        }
        self._engines = {
            m.label: Engine(
                target,
                drafters.get(m.drafter),
                tree=m.shape,
                rule=rule if m.shape else None,
                **options,
            )
            for m in self.methods
        }
        self._warm: set[tuple[str, bool]] = set()

    def reproduces(self, unit: _Unit, stored: Mapping[str, Sequence[MeasuredAnswer]]) -> bool:
        """Whether plain decoding, and each method with a user's code, still gives these answers."""
        labels = [
            m.label
            for m in self.methods
            if m.shape is None
            or any(fingerprint(type(x)) for x in (m.shape, self._drafters[m.drafter]))
        ]
        return all(
            [(a["token_ids"], a["rounds"]) for a in answers]
            == [(a.token_ids, a.rounds) for a in stored[label]]
            for label, answers in self.measure(unit, "", labels).items()
        )

    def measure(self, unit: _Unit, seed: str, labels: Sequence[str] = ()) -> dict[str, Any]:
        """Answers a unit with the methods in `labels`, or all, in an order that `seed` shuffles."""
        answers: dict[str, list[dict[str, Any]]] = {label: [] for label in labels or self._engines}
        turns: list[_Turn] = [(*row.conversation, row.copy) for row in unit.rows]
        while turns:
            requests = [
                later_sample(self._experiment.request(prompt, unit.temperature), copy)
                for prompt, _, copy in turns
            ]
            replies = {}
            for label in random.Random(seed).sample(list(answers), len(answers)):
                compiling = self._engines[label].compile_seconds
                replies[label] = self._decode(label, requests)
                compiled = self._engines[label].compile_seconds - compiling
                answers[label] += [
                    {key: getattr(reply, key) for key in _STORED_FIELDS}
                    | {"compile_seconds": compiled / len(requests)}
                    for reply in replies[label]
                ]
            turns = list(_next_turns(turns, replies[PLAIN]))
        return answers

    def _decode(self, label: str, requests: Sequence[Request]) -> list[Reply]:
        engine, kind = self._engines[label], (label, requests[0].temperature > 0)
        if kind not in self._warm:
            self._warm.add(kind)
            limit = min(_WARM_UP_TOKENS, requests[0].max_new_tokens or _WARM_UP_TOKENS)
            list(updates(engine, [dataclasses.replace(requests[0], max_new_tokens=limit)]))
        done = {u.ticket: u.reply for u in updates(engine, requests) if u.reply}
        if error := next((reply.error for reply in done.values() if reply.error), None):
            raise InputError(f"{label} failed: {error}")
        return [done[ticket] for ticket in sorted(done)]

    def stages(self, prompt: Any, answer: Sequence[int], temperature: float) -> dict[str, Any]:
        """Times each method's stages halfway through one answer.

        Methods with an adaptive budget are left out, since their rounds have no single cost.
        """
        experiment = self._experiment
        request = experiment.request(prompt, temperature)
        ids = prepare(self._target, request).prompt_ids
        sampling = {name: getattr(request, name) for name in ("temperature", "top_k", "top_p")}
        requests = [midway(ids, answer, **sampling)] * experiment.batch_size
        fixed = [m for m in self.methods if m.shape is None or m.shape.budget is not None]
        pairs = [(self._drafters[m.drafter], m.shape) if m.shape else None for m in fixed]
        seconds = time_stages(self._target, pairs, requests, experiment.attention)
        return {m.label: each._asdict() for m, each in zip(fixed, seconds, strict=True)}


def _next_turns(turns: Sequence[_Turn], replies: Sequence[Reply]) -> Iterator[_Turn]:
    """The conversations' next turns. All methods continue from these replies, so prompts match."""
    for (prompt, follow_ups, copy), reply in zip(turns, replies, strict=True):
        if follow_ups:
            before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            answered = {"role": "assistant", "content": reply.text}
            asked = {"role": "user", "content": follow_ups[0]}
            yield [*before, answered, asked], follow_ups[1:], copy
