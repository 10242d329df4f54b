"""A small language model with the target's vocabulary (Leviathan et al., arXiv 2211.17192)."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from ddtree_jax.drafters.protocol import Anchors, Committed, States
from ddtree_jax.drafters.stepwise.beam import Search, Step, Stepwise, pick
from ddtree_jax.drafters.stepwise.untrained import Untrained, config_for
from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import CONFIG_FILE, Name, open_model
from ddtree_jax.files.storage import digest, read_json
from ddtree_jax.layers.cache import AcceptedPath, ByPosition, Paged
from ddtree_jax.layers.head import Head
from ddtree_jax.ops.attention.mask import TreeMask, pack_bits
from ddtree_jax.progress import log
from ddtree_jax.targets.loading import load_target
from ddtree_jax.targets.target import LayerCaches, Target
from ddtree_jax.text.tokenizer import Tokenizer
from ddtree_jax.text.tokenizer_files import load_tokenizer
from ddtree_jax.tree.draft import Candidates

_BLOCK_SIZE = 8
_ARCHITECTURES = ("ForCausalLM", "ForConditionalGeneration")
_OTHER_DRAFTER_KEYS = ("dflash_config", "speculators_config", "eagle_config", "markov_rank")
# A step is taken only if the probability of its paths is at least `_WORTH` times the drafter's size
# over the target's, or `_MOST_WORTH` if that is less.
_WORTH, _MOST_WORTH = 5.0, 0.6


class Caches(NamedTuple):
    """The model's KV cache and its final hidden state at each token. Both include the root."""

    layers: LayerCaches
    states: ByPosition


class LanguageModel(Untrained, Stepwise):
    """A small language model as a drafter.

    It runs on the new root along with the accepted tokens, so the first depth needs no step.
    """

    kind = "language-model"

    model: Target

    @classmethod
    def recognises(cls, raw: Mapping[str, Any]) -> bool:
        named = (raw.get("architectures") or [_ARCHITECTURES[0]])[0]
        is_special = "eagle" in named.lower() or any(key in raw for key in _OTHER_DRAFTER_KEYS)
        return "model_type" in raw and named.endswith(_ARCHITECTURES) and not is_special

    @classmethod
    def of(cls, target: Target, name: Name) -> Self:
        files = open_model(name)
        tokenizer = load_tokenizer(files)
        if tokenizer and target.tokenizer:
            _check_tokens(tokenizer, target.tokenizer, name)
        configs = (read_json(files.folder / CONFIG_FILE), json.loads(target.config_json))
        kind = target.kind if len({raw.get("model_type") for raw in configs}) == 1 else None
        model = load_target(name, dtype=target.dtype, mesh=target.mesh.devices.shape, kind=kind)
        sizes = (model.config.vocab_size, target.config.vocab_size)
        if sizes[0] != sizes[1] and not (tokenizer and target.tokenizer):
            raise InputError(
                f"{name} has a vocabulary of {sizes[0]} tokens and the target one of {sizes[1]}, "
                "and no tokenizers show that they agree; use a model of the target's own family"
            )
        worth = min(_WORTH * _parameter_count(model) / _parameter_count(target), _MOST_WORTH)
        width, nodes = (8, 48) if target.backend.has_free_tokens else (3, 8)
        return cls(
            model.replace(tokenizer=None),
            config=config_for(target, _BLOCK_SIZE, feature_layers=()),
            search=Search(width, nodes, worth=worth),
        )

    def head(self, target: Target) -> Head:
        return self.model.output_head

    def identity(self) -> str:
        return digest([self.kind, self.depth, repr(self.search), self.model.identity()])

    def empty_cache(self, rows: int, capacity: int, dtype: DTypeLike) -> Caches:
        """An empty cache that keeps every position, even in a sliding-window layer.

        Replay drafts from the middle of a sequence, and so needs them all.
        """
        layers = (layer.mixer.empty_cache(rows, capacity, dtype) for layer in self.model.layers)
        hidden = self.model.config.hidden_size
        return Caches(tuple(layers), ByPosition.empty(rows, capacity, hidden, dtype=dtype))

    def _run(self, target: Target, tokens: Array, cache: Caches, mask: TreeMask) -> Any:
        known = jnp.clip(tokens, 0, self.model.config.vocab_size - 1)
        return self.model.replace(attention=target.attention)(known, cache.layers, mask)

    def commit(self, target: Target, cache: Caches, committed: Committed) -> Caches:
        """Runs the model on the committed tokens and the next root, and caches them.

        The first token is cached already, as the last root, unless it starts the sequence.
        """
        is_start = committed.start == 0
        text = jnp.concatenate([committed.tokens[:, :1], committed.following], 1)
        tokens = jnp.where(is_start[:, None], text, jnp.roll(text, -1, 1))
        nodes = jnp.broadcast_to(jnp.arange(text.shape[1]), text.shape)
        count = committed.count + (is_start & (committed.count > 0))
        path = AcceptedPath(nodes, count, committed.start + ~is_start)

        end, bits = path.start[:, None], pack_bits(nodes[..., None] >= nodes[:, None])
        mask = TreeMask(0 * end, end, (end + nodes)[:, None], bits[:, None])
        forward = self._run(target, tokens, cache, mask)
        path = path.after(forward.outputs[-1][:, -1])
        layers = self.model.replace(attention=target.attention).commit(cache.layers, forward, path)
        return Caches(layers, cache.states.commit(forward.outputs[-1], path))

    def __call__(self, target: Target, cache: Caches, anchors: Anchors) -> States:
        if anchors.root.shape[1] > 1 and not all(isinstance(c, Paged) for c in cache.layers):
            raise InputError(
                f"{self.model.name} has recurrent layers, which cannot draft from the middle of "
                "a text, so it cannot be recorded or replayed; measure it with `ddtree eval`"
            )
        return super().__call__(target, cache, anchors)

    def root_state(self, target: Target, cache: Caches, anchors: Anchors) -> Array:
        return cache.states.at(anchors.position)

    def advance(self, target: Target, cache: Caches, anchors: Anchors, step: Step) -> Array:
        mask = step.mask(anchors.text_start, anchors.position + 1)
        return pick(self._run(target, step.tokens, cache, mask).outputs[-1], step.newest)

    def guess(self, target: Target, cache: Caches, anchors: Anchors, states: Array) -> Candidates:
        """The top-k tokens, without any that lie outside the target's vocabulary.

        The two models' embeddings may be padded to different sizes.
        """
        tokens, log_probs = super().guess(target, cache, anchors, states)
        return Candidates(jnp.where(tokens < self.config.vocab_size, tokens, -1), log_probs)


def _parameter_count(model: Target) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(model))


def _check_tokens(own: Tokenizer, targets: Tokenizer, name: Name) -> None:
    """Refuses another vocabulary. A missing or added token at worst wastes a draft."""
    ours, theirs = ({n: text for text, n in t.native.get_vocab().items()} for t in (own, targets))
    added = {n for each in (own, targets) for n in each.native.get_added_tokens_decoder()}
    different = sorted(n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n))
    if not different:
        return
    conflicts = [n for n in different if n in ours and n in theirs and n not in added]
    token = (conflicts or different)[0]
    found, wanted = (repr(t[token]) if token in t else "missing" for t in (ours, theirs))
    example = f"token {token} is {found} there, and {wanted} in the target's"
    if conflicts:
        raise InputError(
            f"the tokenizer of {name} differs from the target's: {example}; use a model with the "
            "target's tokenizer"
        )
    log.info(
        "The tokenizer of %s differs in %d of the tokens, which cannot change the output: %s",
        *(name, len(different), example),
    )
