"""The settings of an experiment: every combination of methods, budgets, data and temperatures."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ddtree_jax.drafters import Drafter
from ddtree_jax.drafters.tree_choice import default_shape, named_shape
from ddtree_jax.engine.engine import check_batch_size
from ddtree_jax.engine.policies import check_budget
from ddtree_jax.engine.request import Request, check_settings
from ddtree_jax.errors import InputError
from ddtree_jax.evaluation.data_sets import check_source
from ddtree_jax.files.storage import read_toml
from ddtree_jax.settings import checked, defaults, from_table
from ddtree_jax.targets.loading import DEFAULT_TARGET
from ddtree_jax.tree import Shape

PLAIN = "plain"
_REQUEST_SETTINGS = (
    *("max_new_tokens", "top_k", "top_p", "seed", "system", "thinking", "raw"),
    *("accept_threshold_single", "accept_threshold_acc"),
)


class Method(NamedTuple):
    """One way of decoding that an experiment measures.

    Attributes:
        label: Its key in the results.
        shape: Its tree shape and budget; None for plain decoding.
        drafter: The name of its drafter, if several are compared.
        asked: The experiment's method and budget that it stands for, which all drafters share.
    """

    label: str
    shape: Shape | None
    drafter: str = ""
    asked: tuple[str, int | None] = (PLAIN, 0)


def label_of(drafter: str | None, shape: str, budget: int | None) -> str:
    return (f"{drafter}: " if drafter else "") + f"{shape} {'auto' if budget is None else budget}"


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
    target_kind: str | None = None
    drafter_kind: str | None = None
    weights: Literal["int8"] | None = None
    drafters: tuple[str, ...] = ()
    rule: str | None = None

    def __post_init__(self) -> None:
        # Normalise each value, so that equal experiments find the same results.
        for name, value in checked(self).items():
            if isinstance(value, tuple):
                value = tuple(dict.fromkeys(map(float, value) if name == "temperatures" else value))
            is_float = isinstance(defaults(self)[name], float)
            object.__setattr__(self, name, float(value) if is_float else value)
        if not self.datasets or not self.temperatures:
            raise InputError("an experiment needs a data set and a temperature; use --datasets")
        if self.drafters and self.drafter:
            raise InputError("an experiment has both a drafter and drafters; give only one key")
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

    def contenders(self, drafters: Mapping[str, Drafter]) -> list[Method]:
        """The methods to measure, with plain decoding first.

        A shape with a natural size, such as the chain, runs only at that size.
        """
        methods = {PLAIN: Method(PLAIN, None)}
        shapes = [name for name in self.methods if name != PLAIN]
        for (called, drafter), name in itertools.product(drafters.items(), shapes):
            shape = default_shape(drafter)() if name == "tree" else named_shape(name)
            whole = shape.full_size(drafter.depth)
            for budget in [whole] if whole or not self.budgets else self.budgets:
                label = label_of(called, shape.name, budget)
                if label in methods and type(methods[label].shape) is not type(shape):
                    raise InputError(f"two shapes are called {shape.name}; rename one")
                methods[label] = Method(
                    label, shape.replace(budget=budget), called, (name, None if whole else budget)
                )
        return list(methods.values())


def read_experiment(path: str | Path | None, **overrides: Any) -> Experiment:
    """Reads an experiment from a TOML file, if any, with the `overrides` that are not None."""
    return from_table(Experiment, read_toml(path, overrides), "the experiment")
