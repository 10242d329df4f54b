"""DeepSeek-V3 and the families that share its MoE layers: Kimi K2, GLM-4.5 and GLM-4.7-Flash."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any, TypeVar

from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.config import FULL, StackConfig, parse_stack, require_set, with_defaults
from ddtree_jax.layers.experts import Experts, declare_experts
from ddtree_jax.layers.latent_attention import LatentAttention, LatentSizes
from ddtree_jax.layers.layer import FeedForward, Layer, Mixer, Mlp
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.routing import GroupedRouter
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.targets.assembly import TextModel, assemble
from ddtree_jax.targets.family import Family, MtpParts, Raw, require_mtp
from ddtree_jax.targets.target import Target

Latent = TypeVar("Latent", bound=LatentAttention)

_MTP_COUNT = "num_nextn_predict_layers"
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
    "moe_router_dtype": ("float32",),
    "mlp_bias": (False,),
    "swiglu_limit": (),
}
# Keys that concern only training, or how other engines shard the model.
_HARMLESS = (_MTP_COUNT, "num_mtp_layers", "aux_loss_alpha", "seq_aux", "ep_size", "pretraining_tp")
_VISION = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")
_KNOWN_CODE = ("DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration")


@dataclasses.dataclass(frozen=True)
class Design:
    """A parsed config, with the attention that is all that differs between these families.

    Attributes:
        mixer: Declares the attention of the layer with a given index. The index past the last layer
            is the MTP head's.
    """

    config: Any
    stack: StackConfig
    mixer: Callable[[Scope, int], Mixer]

    def layer(self, at: Scope, index: int) -> Layer:
        mixer = self.mixer(at / "self_attn", index)
        return Layer.declare(at, self.stack, mixer, self._mlp(at / "mlp", index))

    def _mlp(self, at: Scope, index: int) -> FeedForward:
        config, hidden = self.config, self.stack.hidden_size
        if index < self.stack.depth and config.mlp_layer_types[index] == "dense":
            return Mlp.declare(at, hidden, self.stack.mlp_size)
        count, size = config.n_routed_experts, config.moe_intermediate_size
        router = GroupedRouter.declare(at / "gate", hidden, count, **_routing(config))
        shared = None
        if config.n_shared_experts:
            shared = Mlp.declare(at / "shared_experts", hidden, config.n_shared_experts * size)
        elif at.stored_shape("shared_experts.up_proj.weight") == (0, hidden):
            at.skip((at / "shared_experts").prefix)  # transformers saves empty ones.
        return Experts.of(at, router, declare_experts(at / "experts", hidden, size, count), shared)


def family(design: Callable[[Raw], Design]) -> Family:
    """A family whose layers come from `design`, which is given the text model's config."""

    def target(raw: Raw, scope: Scope) -> Target:
        text = raw.get("text_config", raw)
        parsed, layers = design(text), TextModel.find(scope).layers
        config, stack = parsed.config, parsed.stack.with_arithmetic(**_routing(parsed.config))
        # Some checkpoints keep an MTP head that their config no longer counts.
        has_head = layers.stored_shape(f"{stack.depth}.enorm.weight") is not None
        heads = text.get(_MTP_COUNT, text.get("num_mtp_layers")) or int(has_head)
        scope.skip(*_VISION, *((layers / (stack.depth + n)).prefix for n in range(heads)))
        tied = raw.get("tie_word_embeddings", config.tie_word_embeddings)
        split = {"expert columns": config.moe_intermediate_size}
        return assemble(scope, stack, parsed.layer, tied, split)

    def mtp(raw: Raw, scope: Scope) -> MtpParts:
        text = raw.get("text_config", raw)
        parsed = design(text)
        stack, hidden = parsed.stack, parsed.stack.hidden_size
        at = TextModel.find(scope).layers / stack.depth
        require_mtp(text, _MTP_COUNT, at, "eh_proj")
        # These tensors are copies of the target's own.
        scope.skip((at / "embed_tokens").prefix, (at / "shared_head.head").prefix)
        first, second, final = (
            RmsNorm.declare(at / name, hidden, stack.norm_epsilon)
            for name in ("enorm", "hnorm", "shared_head.norm")
        )
        projection = Linear.declare(at / "eh_proj", hidden, 2 * hidden)
        return MtpParts(first, second, projection, parsed.layer(at, stack.depth), final)

    return Family(target, mtp, _KNOWN_CODE)


def _routing(config: Any) -> dict[str, Any]:
    return {
        "chosen": config.num_experts_per_tok,
        "normalise": bool(config.norm_topk_prob),
        "groups": config.n_group,
        "kept_groups": config.topk_group,
        "scale": float(config.routed_scaling_factor),
    }


def parse(
    raw: Raw,
    model_type: str,
    neutral: Mapping[str, tuple[Any, ...]] | None = None,
    understood: Collection[str] = (),
) -> Any:
    """The config as `with_defaults` gives it, with `mlp_layer_types` filled in if absent."""
    refused = _NEUTRAL | dict(neutral or {})
    config = with_defaults(raw, model_type, neutral=refused, understood=(*_HARMLESS, *understood))
    require_set(config, "n_group", "topk_group", "num_experts_per_tok")
    depth = config.num_hidden_layers
    if getattr(config, "mlp_layer_types", None) is None:
        dense = config.first_k_dense_replace
        config.mlp_layer_types = ["dense" if index < dense else "sparse" for index in range(depth)]
    if len(config.mlp_layer_types) != depth or set(config.mlp_layer_types) - {"dense", "sparse"}:
        raise ValueError(f"mlp_layer_types must say dense or sparse for each of {depth} layers")
    return config


def latent_stack(config: Any) -> StackConfig:
    # Latent attention has no KV heads. These sizes are only the defaults of a new drafter.
    heads = {
        "head_dim": config.qk_rope_head_dim,
        "num_key_value_heads": math.gcd(config.num_attention_heads, 8),
    }
    stack = parse_stack(SimpleNamespace(**vars(config) | heads), [FULL] * config.num_hidden_layers)
    return stack.with_arithmetic(
        score_scale=f"{_score_scale(config):.6g}", adjacent_pairs=_has_interleaved_rope(config)
    )


def declare_latent(
    kind: type[Latent], at: Scope, config: Any, stack: StackConfig, **more: Any
) -> Latent:
    sizes = LatentSizes(
        config.q_lora_rank,
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.qk_rope_head_dim,
        config.v_head_dim,
    )
    return kind.declare(
        at,
        stack,
        sizes,
        scale=_score_scale(config),
        bias=config.attention_bias,
        adjacent_pairs=_has_interleaved_rope(config),
        **more,
    )


def _has_interleaved_rope(config: Any) -> bool:
    return bool(getattr(config, "rope_interleave", True))


def _score_scale(config: Any) -> float:
    """The scale of attention scores. YaRN's `mscale_all_dim` applies to non-RoPE channels too."""
    rope, sharpening = config.rope_parameters, 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        sharpening += 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    return sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim)


def _latent(config: Any) -> Design:
    stack = latent_stack(config)
    return Design(config, stack, lambda at, _: declare_latent(LatentAttention, at, config, stack))


def _deepseek_v3(raw: Raw) -> Design:
    if (kind := raw.get("model_type", "kimi_k2")) not in ("deepseek_v3", "kimi_k2"):
        raise ValueError(f"a text model of type {kind} is not supported")
    return _latent(parse(raw, "deepseek_v3", {"mlp_layer_types": (), "index_topk": ()}))


def _glm4_moe_lite(raw: Raw) -> Design:
    """GLM-4.7-Flash, which in transformers has one dense layer unless `mlp_layer_types` is set."""
    neutral = None if raw.get("mlp_layer_types") else {"first_k_dense_replace": (1,)}
    understood = () if neutral else ("first_k_dense_replace",)
    return _latent(parse(raw, "glm4_moe_lite", neutral, understood))


def _glm4_moe(raw: Raw) -> Design:
    config = parse(raw, "glm4_moe", {"mlp_layer_types": ()})
    stack = parse_stack(config, [FULL] * config.num_hidden_layers, partial_rope=True)

    def mixer(at: Scope, _: int) -> Mixer:
        options = {"head_norms": config.use_qk_norm, "input_bias": config.attention_bias}
        return Attention.declare(at, stack, 0, output_bias=False, **options)

    return Design(config, stack, mixer)


DEEPSEEK_V3, GLM4_MOE, GLM4_MOE_LITE = map(family, (_deepseek_v3, _glm4_moe, _glm4_moe_lite))
