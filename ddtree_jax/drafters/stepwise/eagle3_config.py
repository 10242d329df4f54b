"""An EAGLE-3 drafter's keys in a recipe, and its config.json in each trainer's format."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from ddtree_jax.drafters.config import OUR_KEY, DrafterConfig, StackSettings
from ddtree_jax.drafters.dflash import speculators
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

_BLOCK_SIZE = 8  # EAGLE-2's depth of 7
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_FEATURE_COUNT = "num_aux_hidden_states"
_SWITCHES = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_OWN_KEYS = (
    *(*_SWITCHES, _LAYER_IDS, OUR_KEY, "block_size", "draft_vocab_size", "eagle_config"),
    *("target_hidden_size", "target_layer_ids", "num_target_layers"),
    *("ttt_length", "step_loss_decay", "target_model_name_or_path", "draft_num_hidden_layers"),
)
# Other drafter designs share EAGLE-3's keys. These are the values that EAGLE-3 itself has.
_NEUTRAL = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "parallel_draft_heads_num_layers": 1,
    "parallel_drafting": False,
    "bias": False,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Eagle3Settings(StackSettings):
    """The recipe keys of an EAGLE-3 drafter.

    Training unrolls a step for each draft of the block. By default the drafter reads a low, a
    middle and a high layer of the target.

    Attributes:
        vocabulary: Restricts the drafter to this many frequent tokens, which makes its head cheap.
    """

    layers: int = within(1, 1, 64)
    vocabulary: int | None = within(None, 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Eagle3Config(DrafterConfig):
    """An EAGLE-3 drafter's config, in any trainer's format.

    Attributes:
        feature_layers: Empty if the config.json names none. `completed` then fills in the default
            for the target's depth.
        unnumbered: The layers that SpecForge's key names, which engines count in two different
            ways.
        norm_before_residual, norm_before_fc, fc_norm, norm_output: As in the speculators library.
        text: The config.json that it was read from.
    """

    recipe_keys = Eagle3Settings
    default_loss: ClassVar[Mapping[str, Any]] = {
        "labels": "distribution",
        "temperature": 1.0,
        "weights": "decay",
        "gamma": -1 / math.log(0.8),
    }

    stack: StackConfig
    draft_vocab_size: int
    unnumbered: tuple[int, ...]
    head_norms: bool
    attention_bias: bool
    mlp_bias: bool
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool
    text: str = dataclasses.field(repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.draft_vocab_size <= self.vocab_size:
            raise ValueError(f"draft_vocab_size is not within the vocabulary's {self.vocab_size}")
        if min(self.feature_layers, default=0) < 0:
            raise InputError(
                "the drafter reads the target's embedding as a feature, which is not supported; "
                "use one that reads only layers"
            )

    @property
    def features(self) -> int:
        return len(self.feature_layers or self.unnumbered) or 3

    @classmethod
    def for_target(cls, target: Target, settings: Eagle3Settings) -> Self:
        """A new drafter's config, in the format of speculators, which vLLM reads."""
        stack, layers = target.config, settings.layers_json(target)
        # transformers, and so speculators, refuses Llama's layers unless the number of heads
        # divides the hidden size.
        family = "qwen3" if stack.hidden_size % layers["num_attention_heads"] else "llama"
        features = settings.feature_layers or default_feature_layers(stack.depth)
        raw = {
            "architectures": ["Eagle3DraftModel"],
            **speculators.header("eagle3", settings.block_size - 1, target.name),
            "transformer_layer_config": {"model_type": family, **layers},
            _LAYER_IDS: [layer + 1 for layer in features],
            "draft_vocab_size": min(settings.vocabulary or stack.vocab_size, stack.vocab_size),
            "block_size": settings.block_size,
            "norm_before_residual": True,
        }
        with reading("the recipe's drafter"):
            return cls.from_json(raw)

    @classmethod
    def from_json(cls, raw: Mapping[str, Any]) -> Self:
        nested = dict(raw.get("eagle_config") or {})
        _refuse_other_designs(raw, nested)
        flat = {key: value for key, value in raw.items() if key not in (*_OWN_KEYS, *_NEUTRAL)}
        if "transformer_layer_config" in raw:
            layers = dict(raw["transformer_layer_config"])
            family = layers.get("model_type", "qwen3")
        else:  # Of these trainers only DeepSpec builds Qwen3's layers, whatever the model type.
            layers = flat
            family = "qwen3" if raw.get("architectures") == ["Qwen3Eagle3Model"] else "llama"
        if family not in ("llama", "qwen3"):
            raise InputError(f"EAGLE-3 drafters with {family} layers are not supported")
        parsed = _layer_config(layers, family)
        types = getattr(parsed, "layer_types", None) or [FULL] * parsed.num_hidden_layers
        stack = parse_stack(parsed, types)
        check_layer_types(stack, FULL, SLIDING)
        if family == "qwen3" and layers is flat and stack.depth > 1:
            raise InputError("DeepSpec's EAGLE-3 drafters of several layers are not supported")
        counted_from_the_embedding = [layer - 1 for layer in raw.get(_LAYER_IDS) or ()]
        switches: dict[str, Any] = {key: bool(raw.get(key, nested.get(key))) for key in _SWITCHES}
        return cls(
            vocab_size=stack.vocab_size,
            hidden_size=raw.get("target_hidden_size") or stack.hidden_size,
            target_depth=raw.get("num_target_layers"),
            block_size=raw.get("block_size", _BLOCK_SIZE),
            feature_layers=tuple(raw.get("target_layer_ids") or counted_from_the_embedding),
            unnumbered=tuple(nested.get(_LAYER_IDS) or ()),
            stack=stack,
            draft_vocab_size=raw.get("draft_vocab_size") or stack.vocab_size,
            head_norms=family == "qwen3",
            attention_bias=bool(parsed.attention_bias),
            mlp_bias=bool(getattr(parsed, "mlp_bias", False)),
            text=json.dumps(raw),
            **switches,
        )

    def completed(self, target: Target) -> Self:
        if self.feature_layers:
            return self
        usual = _published_default(target.config.depth)
        if self.unnumbered not in ((), usual, tuple(layer + 1 for layer in usual)):
            ids = list(self.unnumbered)
            raise InputError(
                f"the drafter's eagle_config names the layers {ids}, which engines count in two "
                f'ways; add "target_layer_ids": {ids} to its config.json if SpecForge or ModelOpt '
                f'trained it, or "{_LAYER_IDS}": {ids} if 0 is the embedding'
            )
        return dataclasses.replace(self, feature_layers=usual)

    def as_json(self) -> dict[str, Any]:
        raw: dict[str, Any] = json.loads(self.text)
        if layers := raw.get("transformer_layer_config"):
            # vLLM has no default for the activation, and other defaults than ours for the rest.
            layers.setdefault("hidden_act", "silu")
            layers.setdefault("model_type", "qwen3")
            layers[_FEATURE_COUNT] = self.features
            raw["norm_before_residual"] = self.norm_before_residual
        return raw | {"block_size": self.block_size}

    def identity(self) -> dict[str, Any]:
        switches = [getattr(self, key) for key in _SWITCHES]
        return self.stack.identity() | {"features": self.feature_layers, "norms": switches}


def _layer_config(layers: Mapping[str, Any], family: str) -> Any:
    """The settings of the drafter's layers, with transformers' defaults."""
    # A drafter uses neither token, and transformers warns if their ids lie outside a small
    # vocabulary.
    asked = {**layers, "bos_token_id": None, "eos_token_id": None}
    asked.pop(_FEATURE_COUNT, None)
    if not {"hidden_size", "num_attention_heads"} <= layers.keys() or not layers.get("head_dim"):
        return with_defaults(asked, family)
    # Llama's config wants the number of heads to divide the hidden size, even if `head_dim` is
    # given.
    width = layers["num_attention_heads"] * layers["head_dim"]
    parsed = with_defaults(asked | {"hidden_size": width}, family)
    parsed.hidden_size = layers["hidden_size"]
    return parsed


def _published_default(target_depth: int) -> tuple[int, ...]:
    return (1, target_depth // 2 - 1, target_depth - 4)


def default_feature_layers(target_depth: int) -> tuple[int, ...]:
    """The paper's three feature layers, or a shallow target's highest three below the last.

    The last layer is avoided because vLLM would not apply the final norm to it.
    """
    is_deep = target_depth >= 7
    below_the_last = tuple(range(max(target_depth - 1, 1)))
    return _published_default(target_depth) if is_deep else below_the_last[-3:]


def _refuse_other_designs(raw: Mapping[str, Any], nested: Mapping[str, Any]) -> None:
    if raw.get("quantization_config"):
        raise InputError("quantised drafters are not supported; use the unquantised one")
    known = {*_NEUTRAL, *_SWITCHES, _LAYER_IDS}
    changed = [(key, value) for key, value in nested.items() if key not in known]
    changed += [
        (key, table[key])
        for table in (raw, nested)
        for key, neutral in _NEUTRAL.items()
        if table.get(key) not in (None, neutral)
    ]
    if changed:
        raise InputError(
            "the drafter sets {} = {!r}, which is not supported; use a plain EAGLE-3 "
            "drafter".format(*changed[0])
        )
