"""A drafter's config.json, in z-lab's format."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ddtree_jax.errors import InputError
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

# Each may stand in `dflash_config` or at the top level; the former wins.
_SETTINGS = (
    *("block_size", "mask_token_id", "target_layer_ids", "input_embedding_scale"),
    *("output_multiplier", "final_logit_softcapping"),
)
_OTHER_KEYS = ("dflash_config", "num_target_layers", "is_causal", "ddtree")


@dataclasses.dataclass(frozen=True)
class DrafterConfig:
    """A drafter's settings.

    Attributes:
        feature_layers: The target layers whose outputs it reads, counted from 0.
        target_depth: How many layers its target has.
        causal: For each layer, whether a slot sees only the slots before it.
        thinking: Whether it was trained on answers with thinking on.
        text: The config.json that it was read from.
    """

    stack: StackConfig
    block_size: int
    mask_id: int
    feature_layers: tuple[int, ...]
    target_depth: int
    causal: tuple[bool, ...]
    bias: bool
    embedding_scale: float
    logit_scale: float
    logit_cap: float | None
    thinking: bool
    text: str = dataclasses.field(repr=False, compare=False)


def default_feature_layers(target_depth: int, count: int) -> tuple[int, ...]:
    """Spread evenly from layer 1 to the third from the end, or over all of a shallow target."""
    count = min(count, target_depth)
    if count == 1:
        return (target_depth // 2,)
    first, last = (1, target_depth - 3) if target_depth - 3 >= count else (0, target_depth - 1)
    return tuple(round(first + i * (last - first) / (count - 1)) for i in range(count))


def parse_drafter_config(
    raw: Mapping[str, Any], source: str = "the drafter's config.json"
) -> DrafterConfig:
    with reading(source):
        _check_variant(raw)
        settings = {key: raw[key] for key in _SETTINGS if key in raw} | raw.get("dflash_config", {})
        layers = {key: value for key, value in raw.items() if key not in _SETTINGS + _OTHER_KEYS}
        qwen3 = with_defaults(layers, "qwen3")
        stack = parse_stack(qwen3, qwen3.layer_types)
        check_layer_types(stack, FULL, SLIDING)
        target_depth, causal = int(raw["num_target_layers"]), raw.get("is_causal")
        cap = float(settings.get("final_logit_softcapping") or 0)
        config = DrafterConfig(
            stack=stack,
            block_size=int(settings.get("block_size", 16)),
            mask_id=int(settings["mask_token_id"]),
            feature_layers=tuple(
                settings.get("target_layer_ids")
                or default_feature_layers(target_depth, stack.depth)
            ),
            target_depth=target_depth,
            causal=tuple(t == SLIDING if causal is None else causal for t in stack.layer_types),
            bias=qwen3.attention_bias,
            embedding_scale=float(settings.get("input_embedding_scale", 1)),
            logit_scale=float(settings.get("output_multiplier", 1)),
            logit_cap=cap if cap > 0 else None,
            thinking=bool(raw.get("ddtree", {}).get("thinking")),
            text=json.dumps(raw),
        )
        if not 2 <= config.block_size <= MAX_BLOCK_SIZE:
            raise ValueError(f"block_size {config.block_size} is not from 2 to {MAX_BLOCK_SIZE}")
        if not 0 <= config.mask_id < stack.vocab_size:
            raise ValueError(f"mask_token_id {config.mask_id} is outside the vocabulary")
        if not set(config.feature_layers) <= set(range(target_depth)):
            raise ValueError(f"target_layer_ids are not all from 0 to {target_depth - 1}")
        return config


def _check_variant(raw: Mapping[str, Any]) -> None:
    architecture = (raw.get("architectures") or ["a model with no architecture"])[0]
    if architecture != "DFlashDraftModel":
        raise InputError(f"{architecture} is not supported as a drafter; use a DFlash drafter")
    if unknown := sorted(set(raw.get("dflash_config", {})) - set(_SETTINGS)):
        raise InputError(
            f"the drafter sets dflash_config.{unknown[0]}, which is not supported; use a plain "
            "DFlash drafter"
        )
    if (version := raw.get("ddtree", {}).get("version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"the drafter has format {version}; upgrade ddtree-jax to read it")


def check_pair(drafter: DrafterConfig, target: StackConfig) -> None:
    for what, made_for, actual in (
        ("hidden size", drafter.stack.hidden_size, target.hidden_size),
        ("layer count", drafter.target_depth, target.depth),
        ("vocabulary size", drafter.stack.vocab_size, target.vocab_size),
    ):
        if made_for != actual:
            raise InputError(
                f"the drafter was made for a target with {what} {made_for}, and this target has "
                f"{actual}; use this target's own drafter, or make one with `ddtree train`"
            )


def exported_config(config: DrafterConfig) -> dict[str, Any]:
    """With both spellings of the block size and of RoPE, so that old and new readers agree."""
    raw: dict[str, Any] = json.loads(config.text)
    layers = {key: value for key, value in raw.items() if key not in _SETTINGS + _OTHER_KEYS}
    rope = dict(with_defaults(layers, "qwen3").rope_parameters)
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
        "ddtree": raw.get("ddtree", {}) | {"version": FORMAT_VERSION},
    }
