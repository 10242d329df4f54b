"""The sizes and settings of a stack of layers, from a config.json."""

import contextlib
import copy
import dataclasses
import functools
import importlib.metadata
import logging
from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, Self

from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import remembered
from ddtree_jax.layers.rope import Rope, parse_rope, stretched_context
from ddtree_jax.progress import log

FULL, SLIDING = "full_attention", "sliding_attention"

# Keys with which other families change the arithmetic, and the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "query_pre_attn_scalar": (),
    "clip_qkv": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "no_rope_layers": (),
    "per_layer_config": ({},),
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish"),
}
# Keys that published configs carry beyond those that transformers defines for the family.
_KNOWN = {
    *("auto_map", "torch_dtype", "model_type", "head_dim", "rope_theta", "rope_scaling"),
    *("partial_rotary_factor", "is_llama_config", "transformers.js_config", "use_mrope"),
    *("unsloth_fixed", "unsloth_version", "layer_types", "num_local_experts", "num_experts"),
    *("quantization_config", "full_attention_interval", "mamba_ssm_dtype", "mlp_only_layers"),
    *("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "max_window_layers"),
    "pretraining_tp",
    # Older versions of transformers write these into the `text_config` of any family.
    *("add_cross_attention", "bad_words_ids", "begin_suppress_tokens", "decoder_start_token_id"),
    *("cross_attention_hidden_size", "diversity_penalty", "do_sample", "early_stopping", "prefix"),
    *("encoder_no_repeat_ngram_size", "exponential_decay_length_penalty", "finetuning_task"),
    *("forced_bos_token_id", "forced_eos_token_id", "is_decoder", "length_penalty", "max_length"),
    *("min_length", "no_repeat_ngram_size", "num_beam_groups", "num_beams", "output_scores"),
    *("num_return_sequences", "pruned_heads", "remove_invalid_values", "repetition_penalty"),
    *("return_dict_in_generate", "sep_token_id", "suppress_tokens", "task_specific_params"),
    *("temperature", "tf_legacy_loss", "tie_encoder_decoder", "tokenizer_class", "top_k", "top_p"),
    *("torchscript", "typical_p", "use_bfloat16"),
}


@dataclasses.dataclass(frozen=True)
class StackConfig:
    """The sizes and settings that targets and drafters have in common.

    Attributes:
        arithmetic: A family's further settings, by name, that change the results but no weight.
    """

    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    layer_types: tuple[str, ...]
    sliding_window: int | None
    norm_epsilon: float
    rope: Rope
    context_length: int
    arithmetic: tuple[tuple[str, Any], ...] = ()

    @property
    def depth(self) -> int:
        return len(self.layer_types)

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.layer_types[layer] == SLIDING else None

    def identity(self) -> dict[str, Any]:
        """The settings that change the results but no weight.

        Stored digests are computed from this dict, so its keys and values must keep their spelling.
        """
        return {
            "epsilon": float(self.norm_epsilon),
            "rope": [f"{x:.6g}" for x in (*self.rope.frequencies, self.rope.amplitude)],
            "windows": [self.window(layer) for layer in range(self.depth)],
            **dict(self.arithmetic),
        }

    def with_arithmetic(self, **settings: Any) -> Self:
        return dataclasses.replace(self, arithmetic=(*self.arithmetic, *settings.items()))


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Drops the advice to install PyTorch, which transformers gives when imported."""
    logger = logging.getLogger("transformers")

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger.addFilter(is_relevant)
    try:
        yield
    finally:
        logger.removeFilter(is_relevant)


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns any exception from parsing `what` into an `InputError`. Libraries raise all kinds."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{what} is invalid ({' '.join(cause.split())}); correct it") from error


version_of = functools.cache(importlib.metadata.version)


def with_defaults(
    raw: Mapping[str, Any],
    model_type: str | None = None,
    *,
    neutral: Mapping[str, tuple[Any, ...]] | None = None,
    understood: Collection[str] = (),
) -> Any:
    """The attributes of transformers' config, which knows a family's defaults and old spellings.

    A key that is known to change the arithmetic is refused, unless it is `understood`.

    Args:
        model_type: The type whose defaults apply; the config's own if None.
        neutral: Further keys that are refused, unless they have one of these values.
        understood: Keys that the family obeys, or knows to change nothing.
    """
    model_type, refused = model_type or raw["model_type"], _NEUTRAL | dict(neutral or {})
    for key, harmless in refused.items():
        if key not in understood and raw.get(key) is not None and raw[key] not in harmless:
            raise InputError(
                f"config.json sets {key} = {raw[key]!r}, which changes the arithmetic and is not "
                "supported; use a model without it"
            )

    def ask() -> tuple[list[str], dict[str, Any]]:
        with quiet_transformers():
            from transformers import CONFIG_MAPPING

        if model_type not in CONFIG_MAPPING:
            raise InputError(f"this transformers lacks the model type {model_type}; upgrade it")
        kind = CONFIG_MAPPING[model_type]
        config = kind(**copy.deepcopy({k: v for k, v in raw.items() if k != "model_type"}))
        aliases = {alias: getattr(config, alias, None) for alias in config.attribute_map}
        return list(kind().to_dict()), config.to_dict() | aliases

    keys, values = remembered("configs", [version_of("transformers"), model_type, raw], ask)
    known = {*_KNOWN, *refused, *understood, *keys}
    if unknown := sorted(key for key in raw if key not in known and not key.startswith("_")):
        log.warning("ignoring %s in config.json, as transformers does", ", ".join(unknown))
    return SimpleNamespace(**values)


def require_set(config: Any, *keys: str) -> None:
    """Refuses a null in `keys`, which transformers' config allows but its model fails on."""
    if null := [key for key in keys if getattr(config, key) is None]:
        raise ValueError(f"{null[0]} is null")


def parse_stack(
    config: Any, layer_types: list[str] | None = None, partial_rope: bool = False
) -> StackConfig:
    """The sizes in a config that `with_defaults` has read.

    Args:
        layer_types: If None, the config's own, or else full attention in every layer.
        partial_rope: Whether the family allows RoPE on only a part of each head.
    """
    every_layer = [FULL] * config.num_hidden_layers
    layer_types = layer_types or getattr(config, "layer_types", None) or every_layer
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    share = config.rope_parameters.get("partial_rotary_factor", 1.0)
    if config.rope_parameters.get("rope_type") == "proportional":
        share = 1  # This RoPE spans the whole head, and applies the factor itself.
    if share != 1 and not partial_rope:
        raise InputError(
            f"config.json sets partial_rotary_factor = {share}, which this family does not "
            "support; use a model without it"
        )
    context = config.max_position_embeddings
    stack = StackConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=getattr(config, "intermediate_size", 0),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        layer_types=tuple(layer_types),
        sliding_window=getattr(config, "sliding_window", None),
        norm_epsilon=config.rms_norm_eps,
        rope=parse_rope(config.rope_parameters, int(head_size * share), context),
        context_length=max(context, stretched_context(config.rope_parameters)),
    )
    if min(stack.vocab_size, stack.hidden_size, stack.heads, stack.kv_heads, stack.depth) < 1:
        raise ValueError("every size must be positive")
    if head_size % 2:
        raise ValueError(f"RoPE needs an even head size, not {head_size}")
    if stack.heads % stack.kv_heads:
        raise ValueError(f"{stack.kv_heads} KV heads do not divide {stack.heads} heads")
    if SLIDING in layer_types and (stack.sliding_window or 0) < 1:
        raise ValueError("sliding layers need use_sliding_window and a positive sliding_window")
    return stack


def check_layer_types(stack: StackConfig, *supported: str) -> None:
    if others := sorted(set(stack.layer_types) - set(supported)):
        raise InputError(
            f"layers of type {others[0]} are not supported in this family; use a model with "
            f"{' and '.join(supported)} layers"
        )
