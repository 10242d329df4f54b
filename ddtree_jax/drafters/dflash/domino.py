"""Domino (arXiv 2605.29707): a GRU reads the path, and corrects each slot's logits."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ddtree_jax.drafters.dflash.config import BlockSettings, DFlashConfig
from ddtree_jax.drafters.dflash.correction import (
    Code,
    Corrected,
    Memory,
    Reader,
    declare_correction,
    stored_under,
)
from ddtree_jax.errors import InputError
from ddtree_jax.layers.linear import Linear
from ddtree_jax.layers.skeleton import Scope, static
from ddtree_jax.settings import within
from ddtree_jax.targets.target import Target

_SIZES = ("emb_dim", "gru_hidden_dim", "pure_draft_prefix_len")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DominoSettings(BlockSettings):
    """The recipe keys of a Domino drafter.

    Attributes:
        emb_dim: The correction's rank.
        pure_draft_prefix_len: How many of the first drafts get no correction.
    """

    emb_dim: int = within(256, 1)
    gru_hidden_dim: int = within(1024, 1)
    pure_draft_prefix_len: int = within(1, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DominoConfig(DFlashConfig):
    """A Domino drafter's config, read from SpecForge's or ModelOpt's format.

    A new drafter names ModelOpt's architecture, which is the one that SGLang reads.
    """

    name = "domino"
    keys = (*DFlashConfig.keys, *_SIZES)
    recipe_keys = DominoSettings
    default_loss: ClassVar[Mapping[str, Any]] = {
        "labels": "tokens",
        "weights": "decay",
        "gamma": 7.0,
        "curriculum": 0.5,
    }

    emb_dim: int = within(1, 1)
    gru_hidden_dim: int = within(1, 1)
    pure_draft_prefix_len: int = within(0, 0)

    @classmethod
    def new_json(cls, target: Target, settings: DominoSettings) -> dict[str, Any]:
        if settings.vocabulary:
            raise InputError(
                "no checkpoint format can store Domino with drafter.vocabulary; drop that key"
            )
        if settings.pure_draft_prefix_len >= settings.block_size - 1:
            raise InputError(
                "drafter.pure_draft_prefix_len leaves no draft to correct; lower it, or raise "
                "drafter.block_size"
            )
        raw = super().new_json(target, settings)
        raw["dflash_config"] |= {key: vars(settings)[key] for key in _SIZES}
        raw["dflash_config"] |= {"projector_type": cls.name, "shift_label": True}
        return raw | {"block_size": settings.block_size - 1, "emb_dim": settings.emb_dim}

    @classmethod
    def from_json(cls, raw: Mapping[str, Any], **more: Any) -> Self:
        settings = {"pure_draft_prefix_len": 0} | cls.settings_in(raw)
        return super().from_json(raw, **{key: settings[key] for key in _SIZES}, **more)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"uncorrected": self.pure_draft_prefix_len}


class Gru(Reader):
    """PyTorch's GRU without biases, and the first layer of the correction.

    Attributes:
        of_token, of_memory: Project the token and the recurrent state to their terms of the reset
            gate, the update gate and the new state.
        embedding: The target's embedding, which `Domino.reader_for` fills in.
    """

    of_token: Linear
    of_memory: Linear
    mix: Linear
    uncorrected_slots: int = static()
    embedding: Linear | None = None

    @property
    def memory_size(self) -> int:
        return self.of_memory.outputs // 3

    def __call__(
        self, memory: Memory, token: Array, hidden: Array, slot: Any
    ) -> tuple[Memory, Code]:
        assert self.embedding is not None
        new = jnp.split(self.of_token(self.embedding.rows(token, hidden.dtype)), 3, axis=-1)
        old = jnp.split(self.of_memory(memory), 3, axis=-1)
        reset, kept = (jax.nn.sigmoid(new[gate] + old[gate]) for gate in range(2))
        memory = kept * memory + (1 - kept) * jnp.tanh(new[2] + reset * old[2])
        code = jax.nn.silu(self.mix(jnp.concatenate([hidden, memory], axis=-1)))
        return memory, jnp.where(slot >= self.uncorrected_slots, code, 0)


class Domino(Corrected):
    Config = DominoConfig
    kind = "domino"
    paper = "2605.29707"

    @classmethod
    def declare(cls, config: Any, scope: Scope, **more: Any) -> Self:
        own = stored_under(scope, "embed_proj.0.weight", "", "logit_head")
        hidden, memory, rank = config.hidden_size, config.gru_hidden_dim, config.emb_dim

        def gates(suffix: str, inputs: int) -> Linear:
            linear: Linear = jax.tree.map(
                lambda tensor: dataclasses.replace(tensor, name=tensor.name + suffix),
                Linear.declare(own / "prefix_gru", 3 * memory, inputs),
            )
            return linear

        mix = Linear.declare(own / "embed_proj.0", rank, hidden + memory)
        gru = Gru(
            gates("_ih_l0", hidden), gates("_hh_l0", memory), mix, config.pure_draft_prefix_len
        )
        correction = declare_correction(own / "embed_proj.2", config, rank)
        return super().declare(config, scope, reader=gru, correction=correction, **more)

    def reader_for(self, target: Target) -> Reader:
        lent: Gru = self.reader.replace(embedding=target.embedding)
        return lent
