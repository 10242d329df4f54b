"""From a `quantization_config` to the formats that its checkpoint may hold.

Weights stay packed in device memory. Activations and the cache are never quantised, so the scales
that a checkpoint has for those go unused.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.layers.config import reading
from ddtree_jax.layers.storage import fp8, nvfp4

UNUSED_SCALES = (".input_scale", ".input_global_scale", ".q_scale", ".k_scale", ".v_scale")

_MODELOPT_SCHEMES = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")


def formats_of(config: Mapping[str, Any]) -> tuple[Callable[..., Any], ...]:
    """As `Scope.formats`. Each weight's own tensors decide, so unquantised layers stay so."""
    return nvfp4.Nvfp4.declare, functools.partial(fp8.Fp8.declare, block=_fp8_block(config))


def _fp8_block(config: Mapping[str, Any]) -> tuple[int, int]:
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
                if kind == "FLOAT4" and weights.get("group_size") != nvfp4.GROUP:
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
