"""A recipe: every setting of a training run, read from TOML."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from ddtree_jax.drafters.config import Settings
from ddtree_jax.drafters.kinds import KINDS, kind_named, read_settings
from ddtree_jax.drafters.loading import read_config
from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import read_toml
from ddtree_jax.settings import conform, defaults, from_table, within
from ddtree_jax.targets.loading import DEFAULT_TARGET

_RECIPE = "the recipe"


@dataclasses.dataclass(frozen=True)
class CorpusRecipe:
    """The `[corpus]` section of a recipe: how the target answers the prompts.

    Attributes:
        folder: Where the answers are kept, to share them between runs; in the run if None.
        greedy_share: The share of the prompts that are answered greedily, whatever the temperature.
        attention: The attention implementation to decode with.
        weights: With `int8`, a quantised copy of the target writes the answers and the cached
            features.
        keep_answers: Learns from a conversation's own answers instead of the target's.
        cache_features: Stores the target's features, so that a step does not run the target.
        features_folder: Where they are stored; in the run if None.
        held_out: How many documents are kept out of training, to measure acceptance on.
    """

    folder: str | None = None
    max_new_tokens: int = within(256, 2)
    temperature: float = within(0.0, 0, 100)
    greedy_share: float = within(0.0, 0, 1)
    seed: int = 0
    system: str | None = None
    thinking: bool = False
    raw: bool = False
    batch_size: int = within(32, 1, 4096)
    attention: str = "auto"
    weights: Literal["int8"] | None = None
    keep_answers: bool = False
    cache_features: bool = True
    features_folder: str | None = None
    held_out: int = within(8, 0)


@dataclasses.dataclass(frozen=True)
class BatchRecipe:
    """The `[batch]` section: a step takes `accumulate` times `rows` rows of packed documents.

    Attributes:
        anchors: How many blocks are drafted in each row.
        short_block: A smaller block size for two of every three steps, which makes them cheaper.
    """

    rows: int = within(1, 1)
    row_length: int = within(1024, 4)
    anchors: int = within(128, 1)
    accumulate: int = within(1, 1)
    short_block: int | None = within(None, 2)


@dataclasses.dataclass(frozen=True)
class LossRecipe:
    """The `[loss]` section: what is minimised. A kind of drafter may have other defaults.

    Attributes:
        function: A loss of your own, as `FILE.py:NAME`, in place of `labels` and `weights`.
        labels: What is learnt: the corpus's `tokens`, or the target's `distribution` at
            `temperature`. `l1` is 0.9 times the L1 distance from that distribution, plus 0.1 times
            the loss of `tokens`.
        weights: How the slots are weighted: `decay`, as `exp(-(slot - 1) / gamma)`, or `d-pace`.
        gamma: If None, the DFlash paper's value for the block size.
        vocabulary: Takes the softmax over only this many frequent tokens, which is cheaper.
        sampled: How many other tokens are drawn into that softmax in each step, to stand for the
            rest.
        curriculum: Over this share of the steps, the loss moves from the logits without the path's
            correction to those with it.
    """

    labels: Literal["tokens", "distribution", "l1"] = "distribution"
    temperature: float = within(0.5, 1e-3, 100)
    weights: Literal["decay", "d-pace"] = "d-pace"
    gamma: float | None = within(None, 1e-3)
    vocabulary: int | None = within(None, 2)
    sampled: int = within(512, 0)
    function: str | None = None
    curriculum: float = within(0.0, 0, 1)


@dataclasses.dataclass(frozen=True)
class OptimiserRecipe:
    """The `[optimiser]` section of a recipe.

    The learning rate rises over the `warmup` share of the steps, then falls along a cosine.

    Attributes:
        dtype: The type of the arithmetic; the target's if None. The weights stay float32.
    """

    name: Literal["adamw", "muon"] = "muon"
    learning_rate: float = within(2e-3, 0, 10)
    warmup: float = within(0.04, 0, 0.99)
    weight_decay: float = within(0.01, 0, 10)
    clip: float = within(1.0, 1e-9)
    dtype: Literal["float32", "bfloat16"] | None = None
    rematerialise: bool = False


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that decides a run's result.

    A run that was stored before a key existed is read with that key's default. So a new key's
    default must do what runs did without it.
    """

    target: str = DEFAULT_TARGET
    prompts: tuple[str, ...] = ()
    field: str | None = None
    steps: int = within(1000, 1)
    seed: int = within(0, 0)
    save_every: int = within(200, 1)
    evaluate_every: int = within(500, 1)
    corpus: CorpusRecipe = CorpusRecipe()
    drafter: Settings = read_settings({}, _RECIPE)  # noqa: RUF009
    batch: BatchRecipe = BatchRecipe()
    loss: LossRecipe = LossRecipe()
    optimiser: OptimiserRecipe = OptimiserRecipe()
    target_kind: str | None = None

    def __post_init__(self) -> None:
        conform(self)
        for name, section in _sections(self).items():
            conform(section, f"{name}.")
        if type(self.drafter) is not kind_named(self.drafter.kind).Config.settings_type():
            raise InputError("the recipe's drafter has another kind's keys; use read_recipe")


def read_recipe(path: str | Path | None, **overrides: Any) -> Recipe:
    """Reads a recipe from a TOML file, or the defaults, with the `overrides` that are not None.

    An override may be one key of a section: `read_recipe(path, **{"loss.gamma": 4})`.
    """
    return parse_recipe(read_toml(path, overrides))


def parse_recipe(table: Mapping[str, Any]) -> Recipe:
    usual, values = Recipe(), dict(table)
    for name, section in _sections(usual).items():
        if not isinstance(own := table.get(name, {}), Mapping):
            raise InputError(f"{name} in the recipe is a section; write it as [{name}]")
        others = [key for key in flatten(usual) if not key.startswith(f"{name}.")]
        if name == "loss":
            own = {**_default_loss(values["drafter"]), **own}
        values[name] = (
            read_settings(own, _RECIPE, others)
            if name == "drafter"
            else from_table(type(section), own, _RECIPE, f"{name}.", others)
        )
    return from_table(Recipe, values, _RECIPE, more=flatten(usual))


def _default_loss(settings: Settings) -> Mapping[str, Any]:
    """The default `[loss]` keys for the kind of drafter that is trained.

    With `start_from`, that drafter's config decides the built-in kind. If it cannot be read, the
    run reports that later.
    """
    kind = kind_named(settings.kind)
    if settings.start_from is not None and settings.kind in KINDS:
        with contextlib.suppress(InputError):
            kind = read_config(settings.start_from, None)[0]
    return kind.Config.default_loss


def _sections(recipe: Recipe) -> dict[str, Any]:
    return {name: x for name, x in vars(recipe).items() if dataclasses.is_dataclass(x)}


def _flat(recipe: Recipe, values: Callable[[Any], Mapping[str, Any]]) -> dict[str, Any]:
    sections = _sections(recipe)
    top = {key: value for key, value in values(recipe).items() if key not in sections}
    return top | {
        f"{n}.{k}": v for n, section in sections.items() for k, v in values(section).items()
    }


def flatten(recipe: Recipe) -> dict[str, Any]:
    """The recipe as one dict, with keys such as `loss.gamma`.

    A user's own family, drafter or loss appears by its name alone, so that its file may move.
    """
    function = recipe.loss.function
    return _flat(recipe, vars) | {
        "target_kind": recipe.target_kind and recipe.target_kind.rpartition(":")[2],
        "drafter.kind": kind_named(recipe.drafter.kind).kind,
        "loss.function": function and function.rpartition(":")[2],
    }


def flat_defaults(recipe: Recipe) -> dict[str, Any]:
    """The default of each key that `flatten` gives for this recipe."""
    return _flat(recipe, defaults)
