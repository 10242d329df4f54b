"""EAGLE-3 (arXiv 2503.01840): a decoder layer whose input is a token's embedding and a state."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ddtree_jax.drafters import tables
from ddtree_jax.drafters.stepwise.eagle3_config import Eagle3Config
from ddtree_jax.drafters.stepwise.recurrent import Recurrent, default_search
from ddtree_jax.layers.attention import Attention
from ddtree_jax.layers.head import Head
from ddtree_jax.layers.layer import Hidden, Layer, Mlp
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.norm import RmsNorm
from ddtree_jax.layers.skeleton import Scope
from ddtree_jax.ops.mesh import check_divides
from ddtree_jax.targets.target import Target

_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "Qwen3Eagle3Model")


class Eagle3(Recurrent):
    """The EAGLE-3 drafter.

    Attributes:
        state_norm: The first layer's norm of the state. The layer's usual input norm is applied to
            the embedding.
        joint_norm, feature_norms: Norms before `fuse`: one over all the features together, or one
            for each feature layer.
        embedding, own_head, offsets: As in `tables`.
    """

    Config: ClassVar[type[Eagle3Config]] = Eagle3Config
    kind = "eagle3"
    frozen = ("embedding", "own_head", "offsets")

    fuse: Linear
    state_norm: RmsNorm
    joint_norm: RmsNorm | None
    feature_norms: tuple[RmsNorm, ...]
    embedding: Linear | None
    own_head: Linear | None
    offsets: tables.Offsets | None

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        if "speculators_model_type" in raw:
            return bool(raw["speculators_model_type"] == "eagle3")
        named = (raw.get("architectures") or [""])[0]
        # The authors' own checkpoints call themselves language models.
        is_the_authors = named.endswith("ForCausalLM") and "draft_vocab_size" in raw
        return named in _ARCHITECTURES or is_the_authors

    @classmethod
    def declare(cls, config: Eagle3Config, scope: Scope) -> Self:
        stack, hidden, count = config.stack, config.stack.hidden_size, config.features
        check_divides(
            scope.mesh, {"drafter heads": stack.heads}, {"drafter KV heads": stack.kv_heads}
        )
        is_midlayer = scope.stored_shape("midlayer.hidden_norm.weight")
        first = scope / "midlayer" if is_midlayer else scope / "layers" / 0

        def norm(at: Scope, channels: int) -> RmsNorm:
            return RmsNorm.declare(at, channels, stack.norm_epsilon)

        def attention(at: Scope, index: int, inputs: int) -> Attention:
            sizes, bias = dataclasses.replace(stack, hidden_size=inputs), config.attention_bias
            options = {"head_norms": config.head_norms, "input_bias": bias, "output_bias": bias}
            return Attention.declare(at / "self_attn", sizes, index, **options)

        def layer(index: int) -> Layer:
            at = scope / "layers" / index if index else first
            mixer = attention(at, index, hidden)
            if index == 0:
                mixer = mixer.replace(projections=attention(at, 0, 2 * hidden).projections)
            mlp = Mlp.declare(at / "mlp", hidden, stack.mlp_size, config.mlp_bias)
            return Layer.declare(at, stack, mixer, mlp)

        wide, each = count * config.hidden_size, range(count if config.fc_norm else 0)
        sizes = (config.vocab_size, config.draft_vocab_size, hidden)
        return cls(
            layers=tuple(map(layer, range(stack.depth))),
            norm=norm(scope / "norm", hidden),
            fuse=Linear.declare(scope / "fc", hidden, wide),
            state_norm=norm(first / "hidden_norm", hidden),
            joint_norm=norm(scope / "input_norm", wide) if config.norm_before_fc else None,
            feature_norms=tuple(norm(scope / "fc_norm" / n, config.hidden_size) for n in each),
            search=default_search(scope.mesh),
            **tables.declare_tables(scope, *sizes, may_borrow=hidden == config.hidden_size),
        )

    @property
    def feeds_back_normed(self) -> bool:
        return bool(self.config.norm_output)

    def fused(self, features: Float[Array, "*tokens layers hidden"]) -> Array:
        x = features.reshape(*features.shape[:-2], -1)
        x = self.joint_norm(x) if self.joint_norm else x
        if self.feature_norms:
            parts = zip(self.feature_norms, jnp.split(x, features.shape[-2], -1), strict=True)
            x = jnp.concatenate([norm(part) for norm, part in parts], -1)
        return self.fuse(x)

    def paired(self, target: Target, states: Hidden, tokens: Array) -> tuple[Hidden, Hidden]:
        embedded = (self.embedding or target.embedding).rows(tokens, states.dtype)
        normed = self.state_norm(states)
        both = jnp.concatenate([self.layers[0].mixer_norm(embedded), normed], -1)
        return both, normed if self.config.norm_before_residual else states

    def head(self, target: Target) -> Head:
        return Head(self.own_head or target.output_head.linear, tables.token_ids(self.offsets))

    def started(self, target: Target, counts: np.ndarray) -> Self:
        drafter = self.replace(**tables.frequent_rows(target, self.own_head, counts))
        return drafter.replace(norm=tables.near_chance(self.norm, drafter.head(target)))

    def scale_features(self, scale: Float[Array, " inputs"]) -> Self:
        if self.joint_norm or self.feature_norms:
            return self
        return self.replace(fuse=self.fuse.with_matrix(self.fuse.weight.matrix("float32") * scale))

    def tensors(self) -> dict[str, Any]:
        return super().tensors() | tables.stored_maps(self.offsets, self.config.vocab_size)

    def model_card(self, target: str) -> tuple[str, str]:
        summary = f"{len(self.layers)}-layer EAGLE-3 drafter (arXiv 2503.01840)"
        return summary, super().model_card(target)[1]
