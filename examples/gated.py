"""DFlash with a gate on its attention's heads. Train it with drafter.kind = "FILE.py:Gated"."""

import dataclasses

import jax

from ddtree_jax.drafters import DFlash
from ddtree_jax.layers import Attention, Cache, Linear, RmsNorm, Scope


class GatedAttention(Attention):
    gate: Linear | None = None

    def attend(self, x: jax.Array, cache: Cache, block: object, norm: RmsNorm | None) -> tuple:
        heads, own = super().attend(x, cache, block, norm)
        return heads * 2 * jax.nn.sigmoid(self.gate(x, norm=norm)), own


class Gated(DFlash):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Config(DFlash.Config):
        gate: bool = True

    @classmethod
    def declare_attention(cls, config: Config, scope: Scope, index: int) -> Attention:
        plain = super().declare_attention(config, scope, index)
        channels = plain.heads * plain.head_size
        gate = Linear.declare(scope / "gate_proj", channels, config.hidden_size, split=0)
        return GatedAttention(**vars(plain), gate=gate) if config.gate else plain
