"""A DFlash drafter's keys in a recipe, and its config.json."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from ddtree_jax.drafters.config import OUR_KEY, DrafterConfig, Settings, StackSettings
from ddtree_jax.drafters.dflash import speculators
from ddtree_jax.drafters.dflash.formats import CAUSAL_KEYS, LAYOUT_KEYS, agreed, kind_in
from ddtree_jax.errors import InputError
from ddtree_jax.layers.config import (
    FULL,
    SLIDING,
    StackConfig,
    check_layer_types,
    parse_stack,
    reading,
    with_defaults,
)
from ddtree_jax.settings import within
from ddtree_jax.targets.target import Target

_FEATURE_LAYERS = 5
_EMBEDDING = -1  # among the feature layers of a config.json
_OTHER_KEYS = ("dflash_config", "num_target_layers", "is_causal", OUR_KEY)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockSettings(StackSettings):
    """The recipe keys of every block drafter. By default it reads five evenly spread layers.

    Attributes:
        mask_token_id: Ideally a token that never occurs in text; the vocabulary's last if None.
        vocabulary: Restricts the drafter to this many frequent tokens, which makes its head cheap.
        causal: Whether a slot attends only to those before it, so that a small tree needs only the
            first few.
    """

    mask_token_id: int | None = within(None, 0)
    vocabulary: int | None = within(None, 2)
    causal: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashSettings(BlockSettings):
    """The recipe keys of DFlash, with those that only a `dflash2` or `ubtree` drafter uses."""

    selector_rank: int = within(16, 1)
    selector_top_k: int = within(16, 1)
    conv_group_size: int = within(16, 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig(DrafterConfig):
    """A DFlash drafter's config, read from z-lab's format or that of the speculators library.

    Attributes:
        name, architecture: The kind's name as `kind_in` returns it, and the architecture that a new
            config.json names.
        keys: The drafter's own settings. Each may stand in `dflash_config` or at the top level; the
            former wins.
        usually_shifted: The value of `shifted` if no key of the config.json sets it.
        shifted: Whether each slot predicts the token after its own, so that the root's slot gives a
            draft too. The config.json's `block_size` counts slots, and is then one less than ours.
        reads_embedding: Whether the target's embedding of a token precedes its features.
        causal: For each layer, whether a slot sees only the slots before it.
        draft_vocab_size: How many tokens it can propose.
        window_from_anchor: Whether all slots share the anchor's window, as in speculators.
        text: The config.json that it was read from.
    """

    recipe_keys: ClassVar[type[Settings]] = DFlashSettings
    name: ClassVar[str] = "dflash"
    architecture: ClassVar[str] = "DFlashDraftModel"
    usually_shifted: ClassVar[bool] = False
    keys: ClassVar[tuple[str, ...]] = (
        *("block_size", "mask_token_id", "target_layer_ids", "input_embedding_scale"),
        *("output_multiplier", "final_logit_softcapping", "causal", "causal_head", *LAYOUT_KEYS),
        *("use_swa", "swa_window_size", "projector_type", "draft_vocab_size"),
        *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    )

    stack: StackConfig
    mask_id: int
    shifted: bool
    reads_embedding: bool
    causal: tuple[bool, ...]
    bias: bool
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    draft_vocab_size: int
    window_from_anchor: bool
    text: str = dataclasses.field(repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        vocab = self.vocab_size
        if not 0 <= self.mask_id < vocab:
            raise ValueError(f"mask_token_id {self.mask_id} is outside the vocabulary")
        if not 0 < self.draft_vocab_size <= vocab:
            raise ValueError(f"a draft vocabulary of {self.draft_vocab_size} is not within {vocab}")
        if min(self.feature_layers, default=0) < 0:
            raise ValueError(
                f"the feature layers {list(self.feature_layers)} include a negative index"
            )

    @property
    def reduced(self) -> bool:
        return self.draft_vocab_size != self.vocab_size

    @property
    def slots(self) -> int:
        """The number of input tokens in a block: the root and the mask tokens."""
        return self.block_size - self.shifted

    @property
    def layer_ids(self) -> list[int]:
        """The feature layers as a config.json lists them, where -1 is the embedding."""
        return [_EMBEDDING] * self.reads_embedding + list(self.feature_layers)

    @classmethod
    def for_target(cls, target: Target, settings: Any) -> Self:
        with reading("the recipe's drafter"):
            return cls.from_json(cls.new_json(target, settings))

    @classmethod
    def new_json(cls, target: Target, settings: Any) -> dict[str, Any]:
        stack, mask_id = target.config, settings.mask_token_id
        layers = settings.feature_layers or _new_feature_layers(stack.depth)
        raw = {
            "architectures": [cls.architecture],
            "model_type": "qwen3",
            **settings.layers_json(target),
            "num_target_layers": stack.depth,
            "layer_types": [FULL] * settings.layers,
            "hidden_act": "silu",
            "attention_bias": False,
            "block_size": settings.block_size - cls.usually_shifted,
            "dflash_config": {
                "mask_token_id": stack.vocab_size - 1 if mask_id is None else mask_id,
                "target_layer_ids": list(layers),
            },
        }
        if settings.causal:
            raw["is_causal"] = True
        if settings.vocabulary and settings.vocabulary < stack.vocab_size:
            if settings.causal:
                raise InputError("drafter.causal cannot be used with drafter.vocabulary; drop one")
            sizes = (settings.block_size - 1, settings.vocabulary)
            return speculators.from_z_lab(raw, cls.name, *sizes, target.name)
        return raw

    @classmethod
    def settings_in(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The values that a config.json of any format gives to this kind's `keys`."""
        raw = cls._as_z_lab(stored)
        own = raw.get("dflash_config", {})
        if unknown := sorted(set(own) - set(cls.keys)):
            raise InputError(
                f"the drafter sets dflash_config.{unknown[0]}, which is not supported for "
                f"{cls.name}; use a drafter without it"
            )
        return {**{key: raw[key] for key in cls.keys if key in raw}, **own}

    @classmethod
    def _as_z_lab(cls, raw: Mapping[str, Any]) -> Mapping[str, Any]:
        if (found := kind_in(raw)) != cls.name:
            raise InputError(
                f"the drafter's config.json describes {found}, not {cls.name}; correct it"
            )
        return speculators.to_z_lab(raw, cls.keys) if speculators.is_speculators(raw) else raw

    @classmethod
    def _layer_config(cls, raw: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
        if raw.get("quantization_config"):
            raise InputError("quantised drafters are not supported; use the unquantised one")
        own = {k: v for k, v in raw.items() if k not in cls.keys + _OTHER_KEYS}
        if settings.get("use_swa") or settings.get("swa_window_size"):
            window = settings.get("swa_window_size") or raw.get("sliding_window")
            own |= {"use_sliding_window": True, "sliding_window": window}
            own["layer_types"] = own.get("layer_types") or [FULL] * own["num_hidden_layers"]
        # A drafter uses neither token, and transformers warns if Qwen's default ids lie outside a
        # smaller vocabulary.
        return with_defaults(own | {"bos_token_id": None, "eos_token_id": None}, "qwen3")

    @classmethod
    def from_json(cls, raw: Mapping[str, Any], **more: Any) -> Self:
        stored, foreign = raw, speculators.is_speculators(raw)
        raw, settings = cls._as_z_lab(stored), cls.settings_in(stored)
        qwen3 = cls._layer_config(raw, settings)
        types = qwen3.layer_types
        # As in vLLM, use_swa gives every layer the window, and makes none of them causal.
        all_slide = settings.get("use_swa") and SLIDING not in types
        stack = parse_stack(qwen3, [SLIDING] * len(types) if all_slide else types)
        check_layer_types(stack, FULL, SLIDING)
        causal = agreed(CAUSAL_KEYS, {"is_causal": raw.get("is_causal")}, settings)
        shifted = agreed(LAYOUT_KEYS, raw, settings)
        shifted = cls.usually_shifted if shifted is None else shifted
        cap = float(settings.get("final_logit_softcapping") or 0)
        layers = settings.get("target_layer_ids")
        layers = layers or default_feature_layers(raw["num_target_layers"], stack.depth)
        reads_embedding = layers[0] == _EMBEDDING
        return cls(
            vocab_size=stack.vocab_size,
            hidden_size=stack.hidden_size,
            target_depth=raw.get("num_target_layers"),
            block_size=int(settings.get("block_size", 16)) + shifted,
            feature_layers=layers[reads_embedding:],
            stack=stack,
            mask_id=int(settings["mask_token_id"]),
            shifted=shifted,
            reads_embedding=reads_embedding,
            causal=tuple(t == SLIDING if causal is None else causal for t in types),
            bias=bool(qwen3.attention_bias),
            embedding_scale=float(settings.get("input_embedding_scale", 1)),
            logit_scale=float(settings.get("output_multiplier", 1)),
            logit_cap=cap if cap > 0 else None,
            draft_vocab_size=int(settings.get("draft_vocab_size") or stack.vocab_size),
            window_from_anchor=foreign,
            text=json.dumps(stored),
            **more,
        )

    def as_json(self) -> dict[str, Any]:
        """The config.json to save.

        It has both spellings of the block size and of RoPE, so that old and new readers agree.
        """
        raw: dict[str, Any] = json.loads(self.text) | {"block_size": self.slots}
        if speculators.is_speculators(raw):
            return raw
        stored = self.settings_in(raw)
        qwen3 = self._layer_config(raw, stored)
        rope = dict(qwen3.rope_parameters)
        scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
        settings = {
            "block_size": self.slots,
            "mask_token_id": self.mask_id,
            "target_layer_ids": self.layer_ids,
        }
        if (causal := agreed(CAUSAL_KEYS, stored)) is not None:
            raw["is_causal"] = causal
        return raw | {
            "dflash_config": raw.get("dflash_config", {}) | settings,
            "layer_types": list(qwen3.layer_types),
            "rope_parameters": rope,
            "rope_theta": rope["rope_theta"],
            "rope_scaling": None if rope["rope_type"] == "default" else scaling,
        }

    def identity(self) -> dict[str, Any]:
        return self.stack.identity() | {
            "block": (self.block_size, self.mask_id, self.causal, self.window_from_anchor),
            "features": self.layer_ids,
            **({"shifted": True} if self.shifted else {}),
            "scales": (self.embedding_scale, self.logit_scale, self.logit_cap),
        }


def _new_feature_layers(target_depth: int) -> tuple[int, ...]:
    """The default feature layers of a new drafter.

    They avoid a shallow target's last layer, which neither SGLang nor vLLM captures as we do.
    """
    layers = default_feature_layers(target_depth, _FEATURE_LAYERS)
    if 0 < layers[-1] == target_depth - 1:
        return default_feature_layers(target_depth - 1, _FEATURE_LAYERS)
    return layers


def default_feature_layers(target_depth: int, count: int) -> tuple[int, ...]:
    """The ids of `count` layers, spread evenly from layer 1 to the third from the end.

    In a shallow target they are spread over all layers.
    """
    count = min(count, target_depth)
    if count == 1:
        return (target_depth // 2,)
    first, last = (1, target_depth - 3) if target_depth - 3 >= count else (0, target_depth - 1)
    return tuple(round(first + i * (last - first) / (count - 1)) for i in range(count))
