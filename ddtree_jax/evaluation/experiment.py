"""An experiment: methods by budgets by data sets by temperatures."""

import dataclasses
import typing
from pathlib import Path
from typing import Any, NamedTuple

from ddtree_jax.decode.engine import check_batch_size
from ddtree_jax.decode.planner import check_budget
from ddtree_jax.decode.request import Request, check_settings
from ddtree_jax.decode.shaping import default_shape, named_shape
from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.evaluation.data_sets import check_source
from ddtree_jax.files.storage import read_toml
from ddtree_jax.models.drafter import Drafter
from ddtree_jax.models.loading import DEFAULT_TARGET
from ddtree_jax.tree import Shape

PLAIN = "plain"
_REQUEST_SETTINGS = (
    *("max_new_tokens", "top_k", "top_p", "seed", "system", "thinking", "raw"),
    *("accept_threshold_single", "accept_threshold_acc"),
)
_WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


class Method(NamedTuple):
    """`label` is its key in the results, and `shape` is None for plain decoding."""

    label: str
    shape: Shape | None


@dataclasses.dataclass(frozen=True)
class Experiment:
    """The keys of an experiment file. `ddtree eval --help` describes them."""

    datasets: tuple[str, ...] = ()
    methods: tuple[str, ...] = ("chain", "tree")
    budgets: tuple[int, ...] = (7, 15)
    temperatures: tuple[float, ...] = (0.0,)
    count: int | None = None
    field: str | None = None
    target: str = DEFAULT_TARGET
    drafter: str | None = None
    block_size: int | None = None
    max_new_tokens: int | None = None
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    system: str | None = None
    thinking: bool = False
    raw: bool = False
    accept_threshold_single: float = 1.0
    accept_threshold_acc: float = 1.0
    dtype: str | None = None
    batch_size: int = 1
    attention: str = "auto"
    mesh: str = "1,1"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _conformed(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
        if not self.datasets or not self.temperatures:
            raise InputError("an experiment needs a data set and a temperature; use --datasets")
        for source in self.datasets:
            check_source(source)
        for name in set(self.methods) - {PLAIN, "tree"}:
            named_shape(name)
        for budget in self.budgets:
            check_budget(budget)
        for temperature in self.temperatures:
            check_settings(self.request("", temperature))
        check_batch_size(self.batch_size)

    def request(self, prompt: Any, temperature: float) -> Request:
        settings = {name: getattr(self, name) for name in _REQUEST_SETTINGS}
        return Request(prompt, temperature=temperature, **settings)

    def contenders(self, drafter: Drafter) -> list[Method]:
        """Plain decoding first. A shape with a natural size, like the chain, runs only at that."""
        methods = {PLAIN: Method(PLAIN, None)}
        for name in (name for name in self.methods if name != PLAIN):
            shape = default_shape(drafter)() if name == "tree" else named_shape(name)
            whole = shape.full_size(drafter.config.block_size - 1)
            for budget in [whole] if whole or not self.budgets else self.budgets:
                label = f"{shape.name} {'auto' if budget is None else budget}"
                methods[label] = Method(label, shape.replace(budget=budget))
        return list(methods.values())


def _conformed(name: str, value: Any, annotation: Any) -> Any:
    """The value as its field holds it, so that equal experiments have equal settings."""
    kind, *others = typing.get_args(annotation) or (annotation,)
    if typing.get_origin(annotation) is tuple:
        if not isinstance(value, list | tuple):
            raise InputError(f"{name} cannot be {value!r}; use a list, each item {_WORDS[kind]}")
        return tuple(dict.fromkeys(_conformed(name, item, kind) for item in value))
    if kind is float and type(value) is int:
        return float(value)
    if type(value) not in (kind, *others):
        raise InputError(f"{name} cannot be {value!r}; use {_WORDS[kind]}")
    return value


def read_experiment(path: str | Path | None, **overrides: Any) -> Experiment:
    """The defaults, then a TOML file, then the `overrides` that are not None."""
    table = read_toml(path, overrides)
    known = [field.name for field in dataclasses.fields(Experiment)]
    if unknown := [key for key in table if key not in known]:
        hint = did_you_mean(unknown[0], known)
        raise InputError(f"the experiment has an unknown key {unknown[0]!r}; {hint}")
    return Experiment(**table)
