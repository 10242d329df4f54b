"""The settings that every kind of drafter has, in a recipe and in its config.json."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from ddtree_jax.errors import InputError
from ddtree_jax.settings import annotations, conform, from_table, within
from ddtree_jax.targets.target import Target

MAX_BLOCK_SIZE = 64
OUR_KEY = "ddtree"
"""The key of a config.json that holds the format's version, the kind and the `Metadata`."""

_NOT_SETTINGS = (OUR_KEY, "dtype")
# Each of a config's fields that holds a size of the target, with that size's name in its stack.
_TARGET_FIELDS = {"vocab_size": "vocab_size", "hidden_size": "hidden_size", "target_depth": "depth"}
_LAYER_SIZES = {f"target_{name}": name for name in ("heads", "kv_heads", "head_size", "mlp_size")}


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("ddtree_jax.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """A recipe's `[drafter]` section. Each kind adds its own keys.

    Attributes:
        start_from: A drafter to go on training. Its own sizes are then used.
        kind: A built-in one's name, `FILE.py:NAME`, or a subclass of `Drafter`.
    """

    start_from: str | None = None
    kind: str | type = "dflash"

    def __post_init__(self) -> None:
        conform(self, "drafter.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackSettings(Settings):
    """The recipe keys of a drafter made of decoder layers. Sizes left out are the target's.

    Attributes:
        block_size: The number of tokens in a block: the root and the drafts after it.
        feature_layers: Target layers, counted from 0. Each kind has its own default.
    """

    layers: int = within(2, 1, 64)
    block_size: int = within(8, 2, MAX_BLOCK_SIZE)
    feature_layers: tuple[int, ...] | None = within(None, 0)
    mlp_size: int | None = within(None, 1)
    heads: int | None = within(None, 1)
    kv_heads: int | None = within(None, 1)
    head_size: int | None = within(None, 2)

    def layers_json(self, target: Target) -> dict[str, Any]:
        """The keys of a new drafter's config.json that describe its layers."""
        stack = target.config
        return {
            "vocab_size": stack.vocab_size,
            "hidden_size": stack.hidden_size,
            "intermediate_size": self.mlp_size or stack.mlp_size or 3 * stack.hidden_size,
            "num_attention_heads": self.heads or stack.heads,
            "num_key_value_heads": self.kv_heads or stack.kv_heads,
            "head_dim": self.head_size or stack.head_size,
            "num_hidden_layers": self.layers,
            "rms_norm_eps": 1e-6,
            "rope_theta": 1e6,
            "max_position_embeddings": stack.context_length,
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """A drafter's sizes.

    Each field that a subclass adds becomes a key of recipes and of config.json.

    Attributes:
        vocab_size, hidden_size, target_depth: The target's sizes, which no recipe sets.
        target_heads, target_kv_heads, target_head_size, target_mlp_size: Those of the target's
            layers. A built-in kind leaves them None, and has its own layers' sizes in `stack`.
        block_size: The number of tokens in a block: the root and the drafts after it.
        feature_layers: The target layers whose outputs it reads, counted from 0; perhaps none.
            In a default or a recipe, -1 is the last, whose output has the final norm applied.
        default_loss: The defaults for keys that a recipe's `[loss]` section leaves out.
        recipe_keys: A built-in kind's keys in a recipe, which are not the fields of its config.
    """

    default_loss: ClassVar[Mapping[str, Any]] = {}
    recipe_keys: ClassVar[type[Settings]] = Settings

    vocab_size: int
    hidden_size: int
    target_depth: int | None
    target_heads: int | None = None
    target_kv_heads: int | None = None
    target_head_size: int | None = None
    target_mlp_size: int | None = None
    block_size: int = within(8, 2, MAX_BLOCK_SIZE)
    feature_layers: tuple[int, ...] = (-1,)

    def __post_init__(self) -> None:
        conform(self)
        if not 2 <= self.block_size <= MAX_BLOCK_SIZE:
            raise InputError(f"block_size cannot be {self.block_size}; use 2 to {MAX_BLOCK_SIZE}")

    @classmethod
    def _own_fields(cls) -> list[dataclasses.Field[Any]]:
        """The fields that are keys of a recipe: for a variant of a built-in kind, the new ones."""
        taken = [*_TARGET_FIELDS, *_LAYER_SIZES]
        if cls.recipe_keys is not Settings:
            built_in = next(base for base in cls.__mro__ if is_built_in(base))
            taken = [field.name for field in dataclasses.fields(built_in)]
        return [field for field in dataclasses.fields(cls) if field.name not in taken]

    @classmethod
    def added_in(cls, values: Any) -> dict[str, Any]:
        """What a config or some settings hold for the fields that a variant has added."""
        added = () if cls.recipe_keys is Settings else cls._own_fields()
        return {field.name: getattr(values, field.name) for field in added}

    @classmethod
    @functools.cache
    def settings_type(cls) -> type[Settings]:
        if not (own := cls._own_fields()):
            return cls.recipe_keys
        for field in own:
            if field.name in (*annotations(cls.recipe_keys), *_NOT_SETTINGS):
                raise InputError(f"{cls.__qualname__} cannot have a field {field.name}; rename it")
            if field.default is field.default_factory is dataclasses.MISSING:
                raise InputError(f"{cls.__qualname__}.{field.name} has no default; give it one")
        fields = [(field.name, annotations(cls)[field.name], copy.copy(field)) for field in own]
        return dataclasses.make_dataclass(
            "Settings", fields, bases=(cls.recipe_keys,), frozen=True, kw_only=True
        )

    @classmethod
    def for_target(cls, target: Target, settings: Any) -> Self:
        """The config of a new drafter for `target`, from a recipe's settings."""
        stack = target.config
        own = {k: v for k, v in vars(settings).items() if k not in annotations(Settings)}
        own["feature_layers"] = [n + stack.depth * (n < 0) for n in settings.feature_layers]
        sizes = {key: getattr(stack, name) for key, name in (_TARGET_FIELDS | _LAYER_SIZES).items()}
        return cls(**own, **sizes)

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        own = {key: value for key, value in raw.items() if key not in _NOT_SETTINGS}
        return from_table(cls, own, "the drafter's config.json")

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def identity(self) -> dict[str, Any]:
        """The settings that change the drafts but no weight.

        Stored digests are computed from this dict, so its keys and values must keep their spelling.
        """
        return {key: value for key, value in self.as_json().items() if key not in _LAYER_SIZES}

    def completed(self, target: Target) -> Self:
        """This config, with the settings that its config.json leaves to the target filled in."""
        return self

    def check_target(self, target: Target) -> None:
        stack = target.config
        for what, made_for, actual in (
            ("hidden size", self.hidden_size, stack.hidden_size),
            ("layer count", self.target_depth or stack.depth, stack.depth),
            ("vocabulary size", self.vocab_size, stack.vocab_size),
        ):
            if made_for != actual:
                raise InputError(
                    f"the drafter was made for a target with {what} {made_for}, and this target "
                    f"has {actual}; use this target's own drafter, or make one with `ddtree train`"
                )
        if absent := [layer for layer in self.feature_layers if not 0 <= layer < stack.depth]:
            raise InputError(
                f"the drafter reads layer {max(absent)}, and the target's last is "
                f"{stack.depth - 1}; use a drafter whose feature layers this target has"
            )


@dataclasses.dataclass(frozen=True)
class Metadata:
    """What training and fitting have learnt about a drafter. It is saved along with it.

    Attributes:
        thinking: Whether it was trained on completions that were generated with thinking on.
        shortlist: The tokens that were most frequent in its training corpus, if there is such a
            list.
        shapes: The content of its shapes.npz, which is parsed only if a shape needs it.
        folder: Where it was loaded from, for messages.
        window: How many tokens back it reads. A context longer than those it was trained on would
            mislead it.
    """

    thinking: bool = False
    shortlist: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    shapes: bytes | None = dataclasses.field(default=None, repr=False)
    folder: Path = dataclasses.field(default=Path(), compare=False)
    window: int | None = None
