"""A recipe: every setting of a training run, read from TOML."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from ddtree_jax.errors import InputError, did_you_mean
from ddtree_jax.files.storage import read_toml


def _within(default: Any, low: float, high: float = float("inf")) -> Any:
    return dataclasses.field(default=default, metadata={"range": (low, high)})


@dataclasses.dataclass(frozen=True)
class CorpusRecipe:
    """How the target answers the prompts.

    Attributes:
        folder: Where the answers are kept, to share them between runs; in the run if None.
        keep_answers: Learns from a conversation's own answers instead of the target's.
        cache_features: Stores the target's features, so that a step does not run the target.
        features_folder: Where they are stored; in the run if None.
        held_out: Documents that are not trained on, and whose prompts measure acceptance.
    """

    folder: str | None = None
    max_new_tokens: int = _within(256, 2)
    temperature: float = _within(0.0, 0, 100)
    seed: int = 0
    system: str | None = None
    thinking: bool = False
    raw: bool = False
    batch_size: int = _within(32, 1, 4096)
    keep_answers: bool = False
    cache_features: bool = True
    features_folder: str | None = None
    held_out: int = _within(8, 0)


@dataclasses.dataclass(frozen=True)
class DrafterRecipe:
    """The drafter's sizes. Those left out are the target's.

    Attributes:
        start_from: A drafter to go on training, whose own sizes then hold.
        feature_layers: Target layers, counted from 0; five, spread evenly, if None.
        mask_token_id: Best a token that never occurs; the vocabulary's last if None.
        vocabulary: Proposes only this many frequent tokens, which makes its head cheap.
        selector_rank, selector_top_k, conv_group_size: Of a `dflash2` drafter.
    """

    start_from: str | None = None
    kind: Literal["dflash", "dflash2"] = "dflash"
    layers: int = _within(2, 1, 64)
    block_size: int = _within(8, 2, 64)
    feature_layers: tuple[int, ...] | None = None
    mlp_size: int | None = _within(None, 1)
    heads: int | None = _within(None, 1)
    kv_heads: int | None = _within(None, 1)
    head_size: int | None = _within(None, 2)
    mask_token_id: int | None = _within(None, 0)
    vocabulary: int | None = _within(None, 2)
    selector_rank: int = _within(16, 1)
    selector_top_k: int = _within(16, 1)
    conv_group_size: int = _within(16, 1)


@dataclasses.dataclass(frozen=True)
class BatchRecipe:
    """A step takes `accumulate` times `rows` rows of packed documents.

    Attributes:
        anchors: Blocks in each row.
    """

    rows: int = _within(1, 1)
    row_length: int = _within(1024, 4)
    anchors: int = _within(128, 1)
    accumulate: int = _within(1, 1)


@dataclasses.dataclass(frozen=True)
class LossRecipe:
    """What is minimised.

    Attributes:
        labels: The corpus's `tokens`, or the target's `distribution` at `temperature`.
        weights: Over slots: `decay` as `exp(-(slot - 1) / gamma)`, or `d-pace`.
        gamma: The paper's for the block size if None.
        vocabulary: Takes the softmax over only this many frequent tokens, which is cheaper.
        sampled: And over this many others, drawn in each step to stand for the rest.
    """

    labels: Literal["tokens", "distribution"] = "distribution"
    temperature: float = _within(0.5, 1e-3, 100)
    weights: Literal["decay", "d-pace"] = "d-pace"
    gamma: float | None = _within(None, 1e-3)
    vocabulary: int | None = _within(None, 2)
    sampled: int = _within(512, 0)


@dataclasses.dataclass(frozen=True)
class OptimiserRecipe:
    """The rate rises over the `warmup` share of the steps, then falls along a cosine.

    Attributes:
        dtype: Of the arithmetic, over float32 weights; the target's if None.
    """

    name: Literal["adamw", "muon"] = "muon"
    learning_rate: float = _within(2e-3, 0, 10)
    warmup: float = _within(0.04, 0, 0.99)
    weight_decay: float = _within(0.01, 0, 10)
    clip: float = _within(1.0, 1e-9)
    dtype: Literal["float32", "bfloat16"] | None = None
    rematerialise: bool = False


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything that decides a run's result."""

    target: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: tuple[str, ...] = ()
    field: str | None = None
    steps: int = _within(1000, 1)
    seed: int = _within(0, 0)
    save_every: int = _within(200, 1)
    evaluate_every: int = _within(500, 1)
    corpus: CorpusRecipe = CorpusRecipe()
    drafter: DrafterRecipe = DrafterRecipe()
    batch: BatchRecipe = BatchRecipe()
    loss: LossRecipe = LossRecipe()
    optimiser: OptimiserRecipe = OptimiserRecipe()


def read_recipe(path: str | Path | None, **overrides: Any) -> Recipe:
    """The defaults, then a TOML file, then the `overrides` that are not None."""
    return parse_recipe(read_toml(path, overrides))


def parse_recipe(table: Mapping[str, Any]) -> Recipe:
    recipe: Recipe = _section(Recipe, table, "")
    return recipe


def flatten(recipe: Recipe) -> dict[str, Any]:
    """With keys such as `loss.gamma`."""
    flat: dict[str, Any] = {}
    for key, value in dataclasses.asdict(recipe).items():
        flat |= (
            {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
        )
    return flat


def unflatten(flat: Mapping[str, Any]) -> Recipe:
    table: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (table.setdefault(section, {}) if section else table)[name] = value
    return parse_recipe(table)


def _section(kind: Any, table: Any, prefix: str) -> Any:
    if not isinstance(table, Mapping):
        raise InputError(f"{prefix[:-1]} in the recipe is a section; write it as [{prefix[:-1]}]")
    fields = {field.name: field for field in dataclasses.fields(kind)}
    values = {}
    for key, value in table.items():
        if key not in fields:
            hint = did_you_mean(prefix + key, _nearby_keys(key))
            raise InputError(f"the recipe has an unknown key {prefix + key!r}; {hint}")
        field = fields[key]
        if dataclasses.is_dataclass(field.type):
            values[key] = _section(field.type, value, f"{key}.")
            continue
        if not _conforms(value, field.type):
            raise InputError(f"{prefix}{key} cannot be {value!r}; use {_words(field.type)}")
        low, high = field.metadata.get("range", (None, None))
        if low is not None and value is not None and not low <= value <= high:
            bounds = f"at least {low}" if high == float("inf") else f"{low} to {high}"
            raise InputError(f"{prefix}{key} cannot be {value!r}; use {bounds}")
        values[key] = tuple(value) if isinstance(value, list) else value
    return kind(**values)


def _nearby_keys(key: str) -> list[str]:
    """All keys, or those of this very name if it only stands in the wrong section."""
    keys = [*flatten(Recipe()), *dataclasses.asdict(Recipe())]
    return [known for known in keys if known.rpartition(".")[2] == key] or keys


def _conforms(value: Any, kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return value in parts
    if origin in (types.UnionType, typing.Union):
        return any(_conforms(value, part) for part in parts)
    if origin is tuple:
        return isinstance(value, list | tuple) and all(_conforms(v, parts[0]) for v in value)
    return type(value) is kind or (kind is float and type(value) is int)


def _words(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return " or ".join(map(repr, parts))
    if origin is tuple:
        return f"a list, each item {_words(parts[0])}"
    if parts:
        return _words(parts[0])
    return {int: "a whole number", float: "a number", str: "text", bool: "true or false"}[kind]
