"""Weights in NVFP4 and FP8, as ModelOpt and compressed-tensors store them.

They stay packed in device memory, and are unpacked for each product. Activations and the
cache are never quantised, so the scales that a checkpoint has for those go unused.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from ddtree_jax.errors import InputError
from ddtree_jax.models.checkpoint import Checkpoint
from ddtree_jax.models.config import reading
from ddtree_jax.models.weights import Index, Scope, Tensor

UNUSED_SCALES = (".input_scale", ".input_global_scale", ".q_scale", ".k_scale", ".v_scale")

_NVFP4_GROUP = 16
_MODELOPT_SCHEMES = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")


class Packed(struct.PyTreeNode):
    """A matrix whose entry is its code's value, times its group's scale, times `factor`.

    Attributes:
        codes: FP8, or bytes that hold two 4-bit floats, the earlier in the low bits.
        scales: A group is `group` consecutive inputs of one output.
    """

    codes: Array
    scales: Float[Array, "outputs groups"]
    factor: Float[Array, ""]
    group: int = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, width = self.codes.shape
        return outputs, width * (2 if self.codes.dtype == jnp.uint8 else 1)

    def unpack(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        outputs, inputs = self.shape
        if self.codes.dtype == jnp.uint8:
            nibbles = jnp.stack([self.codes & 15, self.codes >> 4], -1).reshape(outputs, inputs)
            # A sign, two bits of exponent and one of mantissa. Moved to those places in a
            # float16, whose exponent has a bias of 15, not 1, they read 2 ** 14 times too small.
            wide = nibbles.astype(jnp.uint16)
            small = lax.bitcast_convert_type((wide & 8) << 12 | (wide & 7) << 9, jnp.float16)
            values = small.astype(jnp.float32) * 2.0**14
        else:
            values = self.codes.astype(jnp.float32)
        scales = self.scales.astype(jnp.float32) * self.factor
        if scales.shape[1] > 1:
            scales = jnp.repeat(scales, self.group, axis=1)[:, :inputs]
        return (values * scales).astype(dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Scales(Tensor):
    """Scales for a whole tensor, or for blocks of `rows` outputs, repeated for each output."""

    stored: tuple[int, ...]
    rows: int

    def read(self, checkpoint: Checkpoint, index: Index) -> np.ndarray:
        scales = checkpoint.read(self.name, self.stored, ()).reshape(-1, self.shape[1])
        return scales[np.arange(self.shape[0]) // self.rows][index]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Factor(Tensor):
    """A stored number to the power of 1, or of -1; or just 1 if there is none."""

    power: int

    def read(self, checkpoint: Checkpoint, index: Index) -> np.ndarray:
        if not self.power:
            return np.ones((), np.float32)
        stored = (1,) if checkpoint.shape(self.name) == (1,) else ()
        return checkpoint.read(self.name, stored, ()).astype(np.float32).reshape(()) ** self.power


def declare_weight(scope: Scope, outputs: int, inputs: int, split: int | None) -> Any:
    """Packed if the checkpoint has scales for it, so that layers left unquantised stay so."""
    stored = scope.stored_shape("weight_scale")
    if scope.fp8_block is None or stored is None:
        return scope.tensor("weight", outputs, inputs, split=split)

    def factor(name: str, power: int) -> Any:
        return _Factor(scope.prefix + name, (), dtype=jnp.float32, power=power)

    # ModelOpt multiplies by its second scale; compressed-tensors divides by its own.
    for codes, second, power in (
        ("weight", "weight_scale_2", 1),
        ("weight_packed", "weight_global_scale", -1),
    ):
        if scope.stored_shape(second) is not None:
            groups = inputs // _NVFP4_GROUP
            return Packed(
                scope.tensor(codes, outputs, inputs // 2, split=split, dtype=jnp.uint8),
                scope.tensor("weight_scale", outputs, groups, split=split, dtype=jnp.float8_e4m3fn),
                factor(second, power),
                _NVFP4_GROUP,
            )

    # FP8 has a scale for the tensor, for each output, for each group or for each block.
    count, (rows, group) = int(np.prod(stored)), scope.fp8_block
    if count == 1:
        rows, group = outputs, inputs
    elif stored[0] == outputs and inputs % (count // outputs) == 0:
        rows, group = 1, inputs // (count // outputs)
    elif count != -(-outputs // rows) * -(-inputs // group):
        raise InputError(
            f"{scope.prefix}weight_scale has shape {stored}, which does not suit its weight's "
            f"{(outputs, inputs)}; use the config that came with these weights"
        )
    name, shape = scope.prefix + "weight_scale", (outputs, -(-inputs // group))
    scales: Any = _Scales(name, shape, split, dtype=jnp.float32, stored=stored, rows=rows)
    codes = scope.tensor("weight", outputs, inputs, split=split, dtype=jnp.float8_e4m3fn)
    return Packed(codes, scales, factor("", 0), group)


def check_scheme(config: Mapping[str, Any]) -> tuple[int, int]:
    """Refuses other schemes by name. Returns the block that an FP8 scale may cover."""
    with reading("the target's quantization_config"):
        modelopt = config.get("quantization", config)
        method = "modelopt" if "quant_algo" in modelopt else config.get("quant_method")
        if method == "modelopt":
            mixed = modelopt["quant_algo"] == "MIXED_PRECISION"
            for layer in modelopt["quantized_layers"].values() if mixed else [modelopt]:
                if layer["quant_algo"] not in _MODELOPT_SCHEMES:
                    raise _unsupported(f"ModelOpt's {layer['quant_algo']}")
            return (modelopt.get("group_size") or 128,) * 2
        if method != "compressed-tensors":
            raise _unsupported(str(method))
        if config.get("transform_config"):
            raise _unsupported("compressed-tensors with transforms")
        if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise _unsupported(sparsity)
        rows, columns = 128, 128
        for group in (config.get("config_groups") or {}).values():
            if weights := group.get("weights"):
                kind = f"{weights.get('type', 'int')}{weights['num_bits']}".upper()
                if kind == "FLOAT4" and weights.get("group_size") != _NVFP4_GROUP:
                    raise _unsupported("MXFP4")
                if "uint8" in str(weights.get("scale_dtype")):
                    raise _unsupported(f"MXFP{weights['num_bits']}")
                if kind not in ("FLOAT4", "FLOAT8"):
                    raise _unsupported(f"compressed-tensors' {kind}")
                rows, columns = weights.get("block_structure") or (rows, columns)
        return rows, columns


def _unsupported(scheme: str) -> InputError:
    return InputError(
        f"{scheme} quantisation is not supported; use an unquantised checkpoint, or an NVFP4 or "
        "FP8 one from ModelOpt or compressed-tensors"
    )
