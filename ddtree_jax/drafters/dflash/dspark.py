"""DSpark (arXiv 2607.05147): a Markov head corrects each slot for the tokens before it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ddtree_jax.drafters.dflash import speculators
from ddtree_jax.drafters.dflash.config import BlockSettings, DFlashConfig
from ddtree_jax.drafters.dflash.correction import (
    Code,
    Corrected,
    Memory,
    Reader,
    declare_correction,
    stored_under,
)
from ddtree_jax.drafters.dflash.formats import agreed
from ddtree_jax.drafters.dflash.model import Caches
from ddtree_jax.drafters.protocol import Anchors, Prediction
from ddtree_jax.errors import InputError
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.settings import within
from ddtree_jax.targets.target import Target

HeadType = Literal["vanilla", "gated", "rnn"]

# SGLang lets each of these override the usual key.
_SGLANG_ALIASES = {
    "dspark_block_size": "block_size",
    "dspark_target_layer_ids": "target_layer_ids",
    "dspark_noise_token_id": "mask_token_id",
    "dspark_markov_head_type": "markov_head_type",
    "dspark_markov_rank": "markov_rank",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DSparkSettings(BlockSettings):
    """The recipe keys of a DSpark drafter.

    Attributes:
        markov_rank: With 0 there is no Markov head, which leaves DFlash in the shifted layout.
    """

    markov_rank: int = within(256, 0)
    markov_head_type: HeadType = "vanilla"
    enable_confidence_head: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class DSparkConfig(DFlashConfig):
    """A DSpark drafter's config, in the format of DeepSpec, speculators, SpecForge or ModelOpt."""

    name = "dspark"
    architecture = "DSparkDraftModel"
    usually_shifted = True
    keys = (
        *DFlashConfig.keys,
        *("markov_rank", "markov_head_type", "attention_mode", "confidence_head_with_markov"),
        *("enable_confidence_head", "use_confidence_head", "confidence_head_alpha", "num_anchors"),
        *_SGLANG_ALIASES,
    )
    recipe_keys = DSparkSettings
    default_loss: ClassVar[Mapping[str, Any]] = {
        "labels": "l1",
        "temperature": 1.0,
        "weights": "decay",
        "gamma": 4.0,
    }

    markov_rank: int = within(0, 0)
    markov_head_type: HeadType
    has_confidence_head: bool
    confidence_head_with_markov: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.has_confidence_head and self.confidence_head_with_markov and not self.markov_rank:
            raise ValueError("confidence_head_with_markov needs a markov_rank above 0")
        if self.markov_rank and self.markov_head_type == "rnn" and not self.shifted:
            raise InputError(
                "DSpark's rnn head with sample_from_anchor = false is not supported, since its "
                "trainer and its engine start it at different slots; use a shifted drafter"
            )

    @classmethod
    def new_json(cls, target: Target, settings: DSparkSettings) -> dict[str, Any]:
        """A new config.json, which has DSpark's keys in two places.

        DeepSpec, SGLang and vLLM read them at the top level, and SpecForge in `dflash_config`.
        """
        raw, own = super().new_json(target, settings), vars(settings)
        head = {key: own[key] for key in cls.keys if key in own and key not in DFlashConfig.keys}
        head["confidence_head_with_markov"] = bool(
            own["enable_confidence_head"] and own["markov_rank"]
        )
        if speculators.is_speculators(raw):
            return raw | head | {"sample_from_anchor": True}
        mode = "mha" if raw["num_key_value_heads"] == raw["num_attention_heads"] else "gqa"
        shared = raw["dflash_config"] | head
        nested = shared | {"projector_type": cls.name, "shift_label": True, "attention_mode": mode}
        return raw | shared | {"sample_from_anchor": True, "dflash_config": nested}

    @classmethod
    def from_json(cls, raw: Mapping[str, Any], **more: Any) -> Self:
        settings = cls.settings_in(raw)
        is_latent = raw.get("transformer_layer_config", raw).get("kv_lora_rank")
        mode = "mla" if is_latent else str(settings.get("attention_mode", "gqa")).lower()
        if mode not in ("gqa", "mha"):
            raise InputError(
                f"DSpark with {mode.upper()} attention is not supported; use one of Qwen3's layers"
            )
        for alias, key in _SGLANG_ALIASES.items():
            if settings.get(alias) not in (None, settings.get(key)):
                raise InputError(f"the drafter's {alias} and {key} disagree; keep only {key}")
        said = agreed({"enable_confidence_head": True, "use_confidence_head": True}, settings)
        is_trained = float(settings.get("confidence_head_alpha") or 0) > 0
        # ModelOpt's confidence head always reads the token before, and it has no key for that.
        with_markov = settings.get("confidence_head_with_markov", "use_confidence_head" in settings)
        return super().from_json(
            raw,
            markov_rank=settings.get("markov_rank") or 0,
            markov_head_type=str(settings.get("markov_head_type", "vanilla")).lower(),
            has_confidence_head=is_trained if said is None else said,
            confidence_head_with_markov=bool(with_markov),
            **more,
        )


class Markov(Reader):
    """The vanilla Markov head, whose code is a table's row for the path's last token."""

    table: Float[Array, "vocab rank"]

    def __call__(
        self, memory: Memory, token: Array, hidden: Array, slot: Any
    ) -> tuple[Memory, Code]:
        return memory, self.table[token]


class GatedMarkov(Markov):
    gate: Linear

    def __call__(
        self, memory: Memory, token: Array, hidden: Array, slot: Any
    ) -> tuple[Memory, Code]:
        row = self.table[token]
        return memory, jax.nn.sigmoid(self.gate(jnp.concatenate([hidden, row], axis=-1))) * row


class RecurrentMarkov(Markov):
    joint: Linear

    @property
    def memory_size(self) -> int:
        return self.table.shape[-1]

    def __call__(
        self, memory: Memory, token: Array, hidden: Array, slot: Any
    ) -> tuple[Memory, Code]:
        inputs = jnp.concatenate([memory, self.table[token], hidden], axis=-1)
        gate, fresh, code = jnp.split(self.joint(inputs), 3, axis=-1)
        kept = jax.nn.sigmoid(gate)
        return kept * memory + (1 - kept) * jnp.tanh(fresh), jnp.tanh(code)


def _declare_markov(scope: Scope, config: DSparkConfig) -> Markov:
    hidden, rank = config.hidden_size, config.markov_rank
    table = scope.tensor("markov_w1.weight", config.vocab_size, rank)
    if config.markov_head_type == "gated":
        return GatedMarkov(
            table, Linear.declare(scope / "gate_proj", rank, hidden + rank, bias=True)
        )
    if config.markov_head_type == "rnn":
        joint = Linear.declare(scope / "joint_proj", 3 * rank, hidden + 2 * rank, bias=True)
        return RecurrentMarkov(table, joint)
    return Markov(table)


class DSpark(Corrected):
    """The DSpark drafter: DFlash with an optional Markov head and confidence head.

    Attributes:
        confidence: Estimates whether a slot's draft is accepted. It is trained and saved for
            serving engines, which shorten their chains by it. It never sees the drafted token, so
            it cannot rank a tree's nodes.
    """

    Config = DSparkConfig
    kind = "dspark"
    paper = "2607.05147"

    confidence: Linear | None

    @classmethod
    def declare(cls, config: Any, scope: Scope, **more: Any) -> Self:
        reader = correction = confidence = None
        if rank := config.markov_rank:
            own = stored_under(
                scope, "markov_w1.weight", "markov_head", "logit_head.markov_head", ""
            )
            reader = _declare_markov(own, config)
            correction = declare_correction(own / "markov_w2", config, rank)
        if config.has_confidence_head:
            names = ("confidence_head.proj", "logit_head.confidence_head.proj", "confidence_proj")
            inputs = config.hidden_size + rank * config.confidence_head_with_markov
            confidence = Linear.declare(stored_under(scope, "weight", *names), 1, inputs, bias=True)
        return super().declare(
            config, scope, reader=reader, correction=correction, confidence=confidence, **more
        )

    def predict(self, target: Target, cache: Caches, anchors: Anchors, path: Array) -> Prediction:
        prediction = super().predict(target, cache, anchors, path)
        if self.confidence is None:
            return prediction
        inputs = (prediction.uncorrected or prediction).hidden
        if self.config.confidence_head_with_markov:
            inputs = jnp.concatenate([inputs, self.reader.table[path[..., :-1]]], axis=-1)
        return prediction._replace(confidence=self.confidence.in_float32(inputs)[..., 0])
