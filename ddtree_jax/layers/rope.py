"""Rotary position embeddings of the default, linear, proportional, Llama 3 and YaRN types."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ddtree_jax.errors import InputError
from ddtree_jax.ops.same_bits import times


class Rotation(NamedTuple):
    cos: Float[Array, "*tokens pairs"]
    sin: Float[Array, "*tokens pairs"]

    def __call__(self, x: Float[Array, "*tokens heads head_size"]) -> Array:
        """Rotates channel `i` with channel `i + pairs`, and leaves any further channels alone."""
        cos, sin = self.cos[..., None, :], self.sin[..., None, :]
        pairs = cos.shape[-1]
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
        turned = times(first, cos) - times(second, sin), times(second, cos) + times(first, sin)
        return jnp.concatenate([*turned, rest], axis=-1).astype(x.dtype)


@dataclasses.dataclass(frozen=True, order=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0

    def at(self, positions: Int[Array, " *tokens"]) -> Rotation:
        angles = positions[..., None] * np.array(self.frequencies, np.float32)
        return Rotation(jnp.cos(angles) * self.amplitude, jnp.sin(angles) * self.amplitude)


def parse_rope(parameters: Mapping[str, Any], channels: int, context: int) -> Rope:
    """The RoPE that transformers' `rope_parameters` describe, for a head's first `channels`."""
    kind, base = parameters.get("rope_type"), float(parameters["rope_theta"])
    frequencies = base ** -(np.arange(0, channels, 2) / channels)
    if kind == "default":
        return Rope(tuple(frequencies))
    if kind == "linear":
        return Rope(tuple(frequencies / parameters["factor"]))
    if kind == "proportional":
        turning = int(parameters.get("partial_rotary_factor", 1.0) * channels // 2)
        frequencies[turning:] = 0
        return Rope(tuple(frequencies / parameters.get("factor", 1.0)))
    if kind not in ("llama3", "yarn"):
        raise InputError(
            f"RoPE of type {kind!r} is not supported; use a model with default, linear, "
            "proportional, llama3 or yarn RoPE"
        )

    # Both types lower the frequencies that complete few turns in the original context, and keep the
    # others.
    original = parameters["original_max_position_embeddings"]
    factor = parameters["factor"] or context / original
    if kind == "llama3":
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        slowed = (high - original * frequencies / (2 * math.pi)) / (high - low)
        amplitude = 1.0
    else:
        slowed = _yarn_ramp(parameters, channels, base, original)
        amplitude = _yarn_amplitude(parameters, factor)
    slowed = slowed.clip(0, 1)
    return Rope(tuple(frequencies * (1 - slowed + slowed / factor)), amplitude)


def stretched_context(parameters: Mapping[str, Any]) -> int:
    """The context length that YaRN extends the model to, or 0 without YaRN.

    Model cards tell users to add YaRN and to leave `max_position_embeddings` as it was.
    """
    if parameters.get("rope_type") != "yarn":
        return 0
    return int(parameters["original_max_position_embeddings"] * (parameters["factor"] or 0))


def _yarn_ramp(
    parameters: Mapping[str, Any], channels: int, base: float, original: int
) -> np.ndarray:
    turns = parameters.get("beta_fast") or 32, parameters.get("beta_slow") or 1
    first, last = (channels / 2 * math.log(original / (2 * math.pi * n), base) for n in turns)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, channels - 1)
    return (np.arange(channels // 2) - first) / (last - first or 1e-3)


def _yarn_amplitude(parameters: Mapping[str, Any], factor: float) -> float:
    if (given := parameters.get("attention_factor")) is not None:
        return float(given)
    growth = 0.1 * math.log(max(factor, 1))
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
