"""A drafter's config.json."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ddtree_jax.errors import InputError
from ddtree_jax.models import speculators
from ddtree_jax.models.config import (
    FULL,
    SLIDING,
    StackConfig,
    check_layer_types,
    parse_stack,
    reading,
    with_defaults,
)

MAX_BLOCK_SIZE = 64
FORMAT_VERSION = 1
DFLASH, DFLASH2 = "DFlashDraftModel", "DFlash2DraftModel"

# Each may stand in `dflash_config` or at the top level; the former wins.
_SETTINGS = (
    *("block_size", "mask_token_id", "target_layer_ids", "input_embedding_scale"),
    *("output_multiplier", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
)
_OTHER_KEYS = ("dflash_config", "num_target_layers", "is_causal", "ddtree")


class DFlash2Config(NamedTuple):
    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


@dataclasses.dataclass(frozen=True)
class DrafterConfig:
    """A drafter's settings.

    Attributes:
        feature_layers: The target layers whose outputs it reads, counted from 0.
        target_depth: How many layers its target has, if the config says.
        causal: For each layer, whether a slot sees only the slots before it.
        draft_vocab_size: How many tokens it can propose.
        window_from_anchor: Whether all slots share the anchor's window, as in speculators.
        thinking: Whether it was trained on answers with thinking on.
        shortlist: The tokens that were most frequent in its training, if it says.
        text: The config.json that it was read from.
        folder: Where it was loaded from, and where its fitted shapes would be.
    """

    stack: StackConfig
    block_size: int
    mask_id: int
    feature_layers: tuple[int, ...]
    target_depth: int | None
    causal: tuple[bool, ...]
    bias: bool
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    draft_vocab_size: int
    window_from_anchor: bool
    dflash2: DFlash2Config | None
    thinking: bool
    shortlist: tuple[int, ...] = dataclasses.field(repr=False, compare=False)
    text: str = dataclasses.field(repr=False, compare=False)
    folder: Path | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def reduced(self) -> bool:
        return self.draft_vocab_size != self.stack.vocab_size


def default_feature_layers(target_depth: int, count: int) -> tuple[int, ...]:
    """Spread evenly from layer 1 to the third from the end, or over all of a shallow target."""
    count = min(count, target_depth)
    if count == 1:
        return (target_depth // 2,)
    first, last = (1, target_depth - 3) if target_depth - 3 >= count else (0, target_depth - 1)
    return tuple(round(first + i * (last - first) / (count - 1)) for i in range(count))


def parse_drafter_config(
    stored: Mapping[str, Any], source: str = "the drafter's config.json"
) -> DrafterConfig:
    """From z-lab's format or from that of the speculators library."""
    with reading(source):
        foreign = speculators.is_speculators(stored)
        raw = speculators.to_z_lab(stored) if foreign else stored
        _check_variant(raw)
        settings = {key: raw[key] for key in _SETTINGS if key in raw} | raw.get("dflash_config", {})
        qwen3 = _layer_config(raw)
        stack = parse_stack(qwen3, qwen3.layer_types)
        check_layer_types(stack, FULL, SLIDING)
        causal, cap = raw.get("is_causal"), float(settings.get("final_logit_softcapping") or 0)
        layers = settings.get("target_layer_ids")
        dflash2 = None
        if raw["architectures"][0] == DFLASH2:
            dflash2 = DFlash2Config(*(int(settings[key]) for key in DFlash2Config._fields))
        config = DrafterConfig(
            stack=stack,
            block_size=int(settings.get("block_size", 16)),
            mask_id=int(settings["mask_token_id"]),
            feature_layers=tuple(
                layers or default_feature_layers(raw["num_target_layers"], stack.depth)
            ),
            target_depth=raw.get("num_target_layers"),
            causal=tuple(t == SLIDING if causal is None else causal for t in stack.layer_types),
            bias=qwen3.attention_bias,
            embedding_scale=float(settings.get("input_embedding_scale", 1)),
            logit_scale=float(settings.get("output_multiplier", 1)),
            logit_cap=cap if cap > 0 else None,
            draft_vocab_size=int(stored["draft_vocab_size"] if foreign else stack.vocab_size),
            window_from_anchor=foreign,
            dflash2=dflash2,
            thinking=bool(raw.get("ddtree", {}).get("thinking")),
            shortlist=tuple(map(int, raw.get("ddtree", {}).get("shortlist", ()))),
            text=json.dumps(stored),
        )
        _check_ranges(config)
        return config


def _layer_config(raw: Mapping[str, Any]) -> Any:
    if raw.get("quantization_config"):
        raise InputError("quantised drafters are not supported; use the unquantised one")
    own = {k: v for k, v in raw.items() if k not in _SETTINGS + _OTHER_KEYS}
    # A drafter uses neither, and transformers warns if Qwen's lie outside a smaller vocabulary.
    return with_defaults(own | {"bos_token_id": None, "eos_token_id": None}, "qwen3")


def _check_ranges(config: DrafterConfig) -> None:
    vocab, extra = config.stack.vocab_size, config.dflash2
    if not 2 <= config.block_size <= MAX_BLOCK_SIZE:
        raise ValueError(f"block_size {config.block_size} is not from 2 to {MAX_BLOCK_SIZE}")
    if not 0 <= config.mask_id < vocab:
        raise ValueError(f"mask_token_id {config.mask_id} is outside the vocabulary")
    if not all(0 <= token < vocab for token in config.shortlist):
        raise ValueError("the shortlist has a token outside the vocabulary")
    if not 0 < config.draft_vocab_size <= vocab:
        raise ValueError(f"a draft vocabulary of {config.draft_vocab_size} is not within {vocab}")
    if not all(type(layer) is int and layer >= 0 for layer in config.feature_layers):
        raise ValueError(f"the feature layers {list(config.feature_layers)} are not all layers")
    if extra and (min(extra) < 1 or extra.selector_top_k > vocab):
        raise ValueError(f"the sizes of {extra} are out of range")
    if extra and config.stack.hidden_size % extra.conv_group_size:
        raise ValueError("conv_group_size does not divide hidden_size")


def _check_variant(raw: Mapping[str, Any]) -> None:
    architecture = (raw.get("architectures") or ["a model with no architecture"])[0]
    settings = raw.get("dflash_config", {})
    variant = settings.get("projector_type") if architecture in (DFLASH, DFLASH2) else architecture
    if variant:
        raise InputError(
            f"{variant} is not supported as a drafter; use a DFlash or DFlash2 drafter"
        )
    if unknown := sorted(set(settings) - set(_SETTINGS)):
        raise InputError(
            f"the drafter sets dflash_config.{unknown[0]}, which is not supported; use a plain "
            "DFlash or DFlash2 drafter"
        )
    if (version := raw.get("ddtree", {}).get("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"the drafter has format {version}; upgrade ddtree-jax to read it")


def check_pair(drafter: DrafterConfig, target: StackConfig) -> None:
    for what, made_for, actual in (
        ("hidden size", drafter.stack.hidden_size, target.hidden_size),
        ("layer count", drafter.target_depth or target.depth, target.depth),
        ("vocabulary size", drafter.stack.vocab_size, target.vocab_size),
    ):
        if made_for != actual:
            raise InputError(
                f"the drafter was made for a target with {what} {made_for}, and this target has "
                f"{actual}; use this target's own drafter, or make one with `ddtree train`"
            )
    if max(drafter.feature_layers) >= target.depth:
        raise InputError(
            f"the drafter reads layer {max(drafter.feature_layers)}, and the target's last is "
            f"{target.depth - 1}; use a drafter whose feature layers this target has"
        )


def exported_config(config: DrafterConfig) -> dict[str, Any]:
    """With both spellings of the block size and of RoPE, so that old and new readers agree."""
    raw: dict[str, Any] = json.loads(config.text)
    raw["ddtree"] = raw.get("ddtree", {}) | {"version": FORMAT_VERSION}
    if config.shortlist:
        raw["ddtree"]["shortlist"] = list(config.shortlist)
    if speculators.is_speculators(raw):
        return raw | {"block_size": config.block_size}
    rope = dict(_layer_config(raw).rope_parameters)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    settings = {
        "block_size": config.block_size,
        "mask_token_id": config.mask_id,
        "target_layer_ids": list(config.feature_layers),
    }
    return raw | {
        "block_size": config.block_size,
        "dflash_config": raw.get("dflash_config", {}) | settings,
        "layer_types": list(config.stack.layer_types),
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if rope["rope_type"] == "default" else scaling,
    }
