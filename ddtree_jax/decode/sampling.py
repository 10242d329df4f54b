"""The target's choice of a token, which never depends on the draft.

Sampling is Gumbel-max, with noise that is a function of the request's key, the position in the
answer and the token id. So every tree, and plain decoding, draw the same tokens.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from ddtree_jax.decode.rules import Logits, Node, Rule, accept_thresholds, under
from ddtree_jax.ops.top_k import TOP_K_IN_XLA, TopK
from ddtree_jax.tree.noise import Noise, gumbel
from ddtree_jax.tree.top_k import greatest

Result = TypeVar("Result")

MOST_CANDIDATES = 64


class Stages(NamedTuple):
    """The sampling stages that some row of a batch needs. The others are not compiled.

    Attributes:
        candidates: If not 0, every row that filters has a `top_k` of at most this.
        biases: For `logit_bias` and `min_tokens`.
        switched: Whether each stage is behind a condition, and runs only if some token needs it.
    """

    noise: bool = False
    top_k: bool = False
    top_p: bool = False
    penalties: bool = False
    thresholds: bool = False
    min_p: bool = False
    biases: bool = False
    logprobs: bool = False
    prompt_logprobs: bool = False
    candidates: int = 0
    switched: bool = False

    def joined(self, other: "Stages") -> "Stages":
        """Stages that serve both sets. Two different ones give all stages, to keep programs few."""
        if Stages() in (self, other) or self == other:
            return max(self, other)
        return ALL_STAGES

    def when(
        self, name: str, is_needed: Array, stage: Callable[[Result], Result], x: Result
    ) -> Result:
        """Applies a stage if it is compiled. It must change nothing where it is not needed."""
        if not getattr(self, name):
            return x
        return lax.cond(is_needed.any(), stage, lambda x: x, x) if self.switched else stage(x)


ALL_STAGES = Stages._make([True] * len(Stages._fields))._replace(candidates=MOST_CANDIDATES)


def candidates_for(top_ks: Iterable[int]) -> int:
    """Rounds up the batch's largest `top_k` to a bucket, or gives 0 if none holds it."""
    most = max((k or math.inf for k in top_ks), default=math.inf)
    return next((count for count in (32, MOST_CANDIDATES) if most <= count), 0)


class Sampling(struct.PyTreeNode):
    """The settings of `Request`, as arrays with an entry for each row.

    Attributes:
        biased_ids, biases: Of `logit_bias`, padded with a bias of 0.
        late_ids: The tokens that cannot be among the first `min_tokens`, padded with -1.
        logprobs, prompt_logprobs: Whether the row wants them.
        rule: A user's verification rule, which applies to all rows.
    """

    key: UInt32[Array, "*rows 2"]
    temperature: Float[Array, " *rows"]
    top_k: Int[Array, " *rows"]
    top_p: Float[Array, " *rows"]
    repetition_penalty: Float[Array, " *rows"]
    frequency_penalty: Float[Array, " *rows"]
    presence_penalty: Float[Array, " *rows"]
    accept_threshold_single: Float[Array, " *rows"]
    accept_threshold_acc: Float[Array, " *rows"]
    min_p: Float[Array, " *rows"]
    biased_ids: Int[Array, "*rows biases"]
    biases: Float[Array, "*rows biases"]
    min_tokens: Int[Array, " *rows"]
    late_ids: Int[Array, "*rows stops"]
    logprobs: Bool[Array, " *rows"]
    prompt_logprobs: Bool[Array, " *rows"]
    stages: Stages = struct.field(pytree_node=False)
    rule: Rule | None = struct.field(pytree_node=False, default=None)

    @property
    def lossy(self) -> Bool[Array, " *rows"]:
        return jnp.minimum(self.accept_threshold_single, self.accept_threshold_acc) < 1

    @property
    def is_biased(self) -> Bool[Array, " *rows"]:
        return (self.biases != 0).any(-1) | (self.min_tokens > 0)

    @property
    def is_penalised(self) -> Bool[Array, " *rows"]:
        is_additive = (self.frequency_penalty != 0) | (self.presence_penalty != 0)
        return is_additive | (self.repetition_penalty != 1)

    @property
    def is_argmax(self) -> Bool[Array, " *rows"]:
        """Whether a row needs no stage at all to choose its tokens."""
        return ~((self.temperature > 0) | self.is_biased | self.is_penalised)

    @property
    def noise(self) -> Noise | None:
        """The noise that shapes may read.

        It is 0 in a lossy row, whose tree affects the draw and so must not depend on the noise.
        """
        temperature = jnp.where(self.lossy | bool(self.rule), 0, self.temperature)
        return Noise(self.key, temperature, self.stages.switched) if self.stages.noise else None


def choose(
    logits: Float[Array, "tokens vocab"], nodes: Node, top_k: TopK = TOP_K_IN_XLA
) -> Int[Array, " tokens"]:
    """The token that follows each node; -1 where the logits allow none.

    Each array of `nodes` has a leading axis of tokens.
    """
    asked, when = nodes.sampling, nodes.sampling.stages.when

    def each(stage: Callable[[Logits, Node], Logits]) -> Callable[[Array], Array]:
        return lambda logits: jax.vmap(stage)(logits, nodes)

    def if_sampled(stage: Callable[[Array], Array], logits: Array) -> Array:
        is_sampled = asked.temperature[:, None] > 0
        return when("noise", is_sampled, lambda x: jnp.where(is_sampled, stage(x), x), logits)

    def scaled(logits: Array) -> Array:
        likely = when("min_p", asked.min_p > 0, each(_likely_enough), logits)
        filtered = _filtered(likely, asked, top_k)
        return when("thresholds", asked.lossy, each(accept_thresholds), filtered)

    biased = when("biases", asked.is_biased, each(_biased), logits)
    logits = when("penalties", asked.is_penalised, each(_penalise), biased)
    if asked.rule:
        ruled = jax.vmap(functools.partial(under, asked.rule))
        logits = ruled(if_sampled(scaled, logits), nodes, biased > -jnp.inf)
        peak, token = top_k.first(if_sampled(each(_with_noise), logits))
        return jnp.where(jnp.isfinite(peak + top_k.first(biased)[0]), token, -1)
    peak, token = top_k.first(if_sampled(lambda x: each(_with_noise)(scaled(x)), logits))
    # After the biases, only these stages can change whether the greatest logit is finite.
    if asked.stages.penalties or asked.stages.thresholds:
        peak, _ = top_k.first(biased)
    return jnp.where(jnp.isfinite(peak), token, -1)


def _scaled(logits: Array, peak: Array, temperature: Array) -> Array:
    """Divides by the temperature. The peak is subtracted first, so overflow gives only -inf."""
    return (logits - peak) / jnp.where(temperature > 0, jnp.maximum(temperature, 1e-30), 1)


def _with_noise(scaled: Logits, node: Node) -> Logits:
    return scaled + gumbel(node.sampling.key, node.answered[None], jnp.arange(len(scaled))[None])[0]


def _biased(logits: Logits, node: Node) -> Logits:
    """Applies `logit_bias` and `min_tokens`."""
    sampling, vocab = node.sampling, len(logits)
    bias = jnp.zeros(vocab).at[sampling.biased_ids].add(sampling.biases)
    is_late = (jnp.arange(vocab)[:, None] == sampling.late_ids).any(-1)
    return jnp.where(is_late & (node.answered < sampling.min_tokens), -jnp.inf, logits + bias)


def _likely_enough(logits: Logits, node: Node) -> Logits:
    """Applies `min_p`: as in vLLM, after the temperature and before the other filters."""
    logits = lax.optimization_barrier(logits)
    scaled = _scaled(logits, logits.max(), node.sampling.temperature)
    return jnp.where(scaled < jnp.log(node.sampling.min_p), -jnp.inf, logits)


def _filtered(logits: Float[Array, "tokens vocab"], asked: Sampling, top_k: TopK) -> Array:
    """Divides by the temperature, and masks the tokens that top-k and then top-p leave out."""
    stages, temperature = asked.stages, asked.temperature[:, None]
    has_top_k, has_top_p = ((asked.temperature > 0) & x for x in (asked.top_k > 0, asked.top_p < 1))

    def among_candidates(logits: Array) -> Array:
        # Computed once, since each pass over them must see the same bits.
        logits = lax.optimization_barrier(logits)
        best, _ = top_k.several(logits, min(stages.candidates, logits.shape[-1]))
        cut = jax.vmap(_cut_off)(logits, best, asked)[:, None]
        return jnp.where(logits < cut, -jnp.inf, _scaled(logits, best[:, :1], temperature))

    def by_top_k(scaled: Array) -> Array:
        kept = _best_until(scaled, jnp.ones_like(scaled), asked.top_k[:, None])
        return jnp.where(kept | ~has_top_k[:, None], scaled, -jnp.inf)

    def by_top_p(scaled: Array) -> Array:
        kept = _best_until(scaled, jax.nn.softmax(scaled), _top_p(asked)[:, None])
        return jnp.where(kept | ~has_top_p[:, None], scaled, -jnp.inf)

    def among_all(logits: Array) -> Array:
        scaled = _scaled(logits, greatest(logits)[:, None], temperature)
        scaled = stages.when("top_k", has_top_k, by_top_k, scaled)
        return stages.when("top_p", has_top_p, by_top_p, scaled)

    if not stages.switched:
        return among_candidates(logits) if stages.candidates else among_all(logits)
    fits = jnp.where(has_top_k, asked.top_k <= stages.candidates, ~has_top_p)
    filtered: Array = lax.cond(has_top_k.any() & fits.all(), among_candidates, among_all, logits)
    return filtered


def _cut_off(logits: Logits, best: Float[Array, " candidates"], sampling: Sampling) -> Array:
    """The least logit that both filters keep, given the `best` ones in falling order.

    Every token that ties with it is kept, even one that is not among `best`.
    """
    peak, cut = best[0], best.take(sampling.top_k - 1, mode="clip")
    if sampling.stages.top_p:
        above = jnp.where(best > cut, jnp.exp(_scaled(best, peak, sampling.temperature)), 0)
        tied = jnp.exp(_scaled(cut, peak, sampling.temperature))
        total = above.sum() + tied * (logits == cut).sum()
        ahead = jnp.where(best > best[:, None], above, 0).sum(-1)
        is_kept = (best >= cut) & ((ahead / total < _top_p(sampling)) | (sampling.top_p >= 1))
        cut = jnp.where(is_kept, best, peak).min()
    return jnp.where(sampling.top_k > 0, cut, -jnp.inf)


def _penalise(logits: Logits, node: Node) -> Logits:
    """Applies vLLM's penalties. A node's ancestors count as its answer; its siblings do not."""
    sampling, tree, positions = node.sampling, node.tree, jnp.arange(len(node.text))

    def counts(ids: Array, counted: Array) -> Array:
        return jnp.zeros(len(logits)).at[ids].add(counted)

    is_prompt = positions < node.prompt_length
    in_answer = counts(node.text, ~is_prompt & (positions <= node.root_position))
    in_answer += counts(tree.token, tree.ancestors()[node.place] & (tree.depth > 0))
    has_occurred = counts(node.text, is_prompt) + in_answer > 0
    repetition = jnp.where(has_occurred, sampling.repetition_penalty, 1)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return (
        logits
        - sampling.frequency_penalty * in_answer
        - sampling.presence_penalty * (in_answer > 0)
    )


def _top_p(sampling: Sampling) -> Array:
    """The probability to keep, which is never nothing: a `top_p` of 0 keeps the best token."""
    return jnp.maximum(sampling.top_p, 1e-30)


def _best_until(scores: Array, weights: Array, goal: Array) -> Bool[Array, "tokens vocab"]:
    """The fewest best tokens whose weights sum to `goal`, and any that tie with the last.

    Finds the cut-off a bit at a time, which costs far less than sorting the vocabulary. Scores
    are at most 0, so the bits of their magnitudes order them.
    """
    order = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32)

    def refine(step: Array, cut: Array) -> Array:
        trial = cut | (1 << (30 - step))
        short = jnp.where(order < trial, weights, 0).sum(-1, keepdims=True) < goal
        return jnp.where(short, trial, cut)

    return order <= lax.fori_loop(0, 31, refine, jnp.zeros_like(order[:, :1]))
