"""What a user asks for, and the checks that it must pass before anything is compiled."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ddtree_jax.decode.logprobs import MAX_LOGPROBS
from ddtree_jax.errors import InputError
from ddtree_jax.grammar import Constraint, Tools
from ddtree_jax.grammar.call_formats import call_spelling, known_format
from ddtree_jax.grammar.refusals import check_text
from ddtree_jax.grammar.tools import as_constraint
from ddtree_jax.settings import checked, is_integer, within
from ddtree_jax.targets.target import Target
from ddtree_jax.text.abilities import abilities_of
from ddtree_jax.text.chat import Chat
from ddtree_jax.text.conversation import Message, conversation_of
from ddtree_jax.text.reasoning import (
    MAX_MARKER_LENGTH,
    Reasoning,
    begun_reasoning,
    is_closed,
    template_reasoning,
)
from ddtree_jax.text.tokenizer import Tokenizer

Prompt = str | Sequence[int] | Sequence[Message]

DEFAULT_MAX_NEW_TOKENS = 256
# Far more than any real text averages, so a prompt that exceeds it is refused before tokenising.
_CHARACTERS_IN_A_TOKEN = 64
MAX_STOP_IDS = 16
MAX_BIASES = 1024
_MOST_BIAS = 100


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt and how to answer it.

    Attributes:
        prompt: A user's message, a list of chat messages, or token ids, which are used as given.
        max_new_tokens: 256 if None. An answer also ends where the model's context does.
        temperature: 0 is greedy.
        top_k: Samples among this many best tokens; 0 or -1 is all.
        top_p: Samples among the best tokens that together have this much probability; 0 keeps
            only the best.
        seed, sample: With the prompt's ids, they fix the sampling noise.
        repetition_penalty: Shrinks the logits of tokens in the prompt or the answer.
        frequency_penalty: Subtracted from a logit for each use of its token in the answer.
        presence_penalty: Subtracted from a logit if its token is in the answer.
        stop: The answer ends before the first of these strings. Reasoning and tool calls may hold
            them.
        stop_ids: The answer ends with the first of these tokens; the target's own if None.
        system: A system message.
        thinking: Passed to the chat template as `enable_thinking`, and as `thinking`. None leaves
            the choice to the template.
        raw: Skips the chat template.
        accept_threshold_single, accept_threshold_acc: SGLang's. Below 1 they accept more drafts
            when sampling, and the output is no longer the target's.
        constraint: What the answer must look like: one from `ddtree_jax.grammar`, a JSON schema
            or a Pydantic model.
        reasoning_end: The text that ends free reasoning and starts the answer. If None, the chat
            template's own when the model is thinking.
        max_reasoning_tokens: After this many tokens of reasoning, that text is forced.
        min_p: Samples among the tokens that have this share of the best one's probability.
        logit_bias: For some token ids, a number from -100 to 100 that is added to the logit.
        min_tokens: Neither a stop token nor a stop string comes before this many tokens.
        ignore_eos: The target's own stop tokens do not end the answer.
        logprobs, prompt_logprobs: Asks for the log-probability of each token of the answer, or of
            the prompt, and for this many of the best at its place.
        template_options: More variables for the chat template, such as `reasoning_effort`.
        cache_salt: Only requests with the same one reuse each other's prefixes.
        continue_final_message: The model goes on with the last message, which is the assistant's.
    """

    prompt: Prompt
    _: dataclasses.KW_ONLY
    max_new_tokens: int | None = within(None, 1)
    temperature: float = within(0.0, 0, 1e6)
    top_k: int = within(0, -1, 2**31 - 1)
    top_p: float = within(1.0, 0, 1)
    seed: int = 0
    sample: int = within(0, 0)
    repetition_penalty: float = within(1.0, 1e-3, 1e3)
    frequency_penalty: float = within(0.0, -2, 2)
    presence_penalty: float = within(0.0, -2, 2)
    stop: str | Sequence[str] | None = ()
    stop_ids: Sequence[int] | None = None
    system: str | None = None
    thinking: bool | None = False
    raw: bool = False
    accept_threshold_single: float = within(1.0, 0, 1)
    accept_threshold_acc: float = within(1.0, 0, 1)
    constraint: Constraint | Mapping[str, Any] | type | None = None
    reasoning_end: str | None = None
    max_reasoning_tokens: int | None = within(None, 0)
    min_p: float = within(0.0, 0, 1)
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = within(0, 0)
    ignore_eos: bool = False
    logprobs: int | None = within(None, 0, MAX_LOGPROBS)
    prompt_logprobs: int | None = within(None, 0, MAX_LOGPROBS)
    template_options: Mapping[str, Any] | None = None
    cache_salt: str | None = None
    continue_final_message: bool = False

    @property
    def lossy(self) -> bool:
        return (self.accept_threshold_single, self.accept_threshold_acc) != (1, 1)


@dataclasses.dataclass(frozen=True)
class Job:
    """A request that has passed its checks, with the defaults filled in.

    Attributes:
        reasoning: None if there is none, or the prompt has ended it.
        late_ids: The tokens that cannot be among the first `min_tokens`.
        continues_text: Whether the answer's text goes on from the prompt's, so that a space at its
            start counts. An answer that starts a turn of a chat does not.
    """

    request: Request
    prompt_ids: tuple[int, ...]
    limit: int
    stop_ids: tuple[int, ...]
    stop_strings: tuple[str, ...]
    constraint: Constraint | None = None
    reasoning: Reasoning | None = None
    late_ids: tuple[int, ...] = ()
    continues_text: bool = True

    @property
    def is_guided(self) -> bool:
        """Whether its tokens are chosen under masks."""
        limited = self.reasoning is not None and self.request.max_reasoning_tokens is not None
        return limited or self.constraint is not None

    @property
    def size(self) -> int:
        """The most tokens that its row will hold."""
        return len(self.prompt_ids) + self.limit


def check_settings(request: Request) -> None:
    """The checks that need no model."""
    checked(request, skip=("prompt", "constraint"))
    stops, marker = _stop_strings(request), request.reasoning_end
    if "" in stops:
        raise InputError(f"stop cannot be {request.stop!r}; use strings that are not empty")
    if marker is not None and not 0 < len(marker) <= MAX_MARKER_LENGTH:
        raise InputError(
            f"reasoning_end cannot be {marker!r}; use 1 to {MAX_MARKER_LENGTH} characters"
        )
    if request.raw and (request.system is not None or request.thinking):
        raise InputError("a raw prompt has no chat template for system or thinking; drop one")
    if request.raw and request.template_options:
        raise InputError("a raw prompt has no chat template for template_options; drop one")
    if request.continue_final_message and (request.raw or not _is_conversation(request.prompt)):
        raise InputError("continue_final_message needs a list of messages; give one, or drop it")
    if stops and request.constraint is not None and not isinstance(request.constraint, Tools):
        raise InputError("a stop string could cut a constrained answer short; drop one of the two")
    if (request.min_tokens or request.ignore_eos) and request.constraint is not None:
        raise InputError("a constraint says where its answer ends; drop min_tokens and ignore_eos")
    if request.min_tokens > (limit := request.max_new_tokens or DEFAULT_MAX_NEW_TOKENS):
        raise InputError(f"min_tokens is above max_new_tokens, {limit}; lower it, or raise that")
    biases = request.logit_bias or {}
    if len(biases) > MAX_BIASES:
        raise InputError(f"logit_bias has {len(biases)} tokens; use at most {MAX_BIASES}")
    for bias in biases.values():
        is_number = isinstance(bias, numbers.Real) and not isinstance(bias, bool)
        if not (is_number and abs(bias) <= _MOST_BIAS):
            raise InputError(f"logit_bias has {bias!r}; use numbers from -100 to 100")


def prepare(target: Target, request: Request, keep_answers: bool = False) -> Job:
    """Checks and tokenises a request.

    Args:
        keep_answers: Whether a conversation that ends with an answer gets another turn, as a
            server's client expects. Otherwise that answer is dropped, as suits a data set's row.
    """
    check_settings(request)
    context, constraint = target.config.context_length, as_constraint(request.constraint)
    ids = checked_ids(target, _encode(target, request, constraint, keep_answers), "the prompt")
    if not ids:
        raise InputError("the prompt is empty; give some text or at least one token id")
    if len(ids) >= context:
        raise InputError(
            f"the prompt has {len(ids)} tokens, and the model's context holds {context} with the "
            "answer; shorten it"
        )
    if (request.max_new_tokens or 0) > context:
        raise InputError(
            f"max_new_tokens is {request.max_new_tokens}, and the model's context holds {context}; "
            f"use at most {context}"
        )
    checked_ids(target, list(request.logit_bias or ()), "logit_bias")
    own = tuple(dict.fromkeys([*target.stop_ids, *_end_of_calls(target, constraint)]))
    stop_ids = () if request.ignore_eos else own
    if request.stop_ids is not None:
        stop_ids = checked_ids(target, request.stop_ids, "stop_ids")
    if len(stop_ids) > MAX_STOP_IDS:
        raise InputError(f"there are {len(stop_ids)} stop ids; use at most {MAX_STOP_IDS}")
    if request.stop and target.tokenizer is None:
        raise InputError("the target has no tokenizer to find stop strings with; use stop ids")
    limit = min(request.max_new_tokens or DEFAULT_MAX_NEW_TOKENS, context - len(ids))
    if constraint and target.tokenizer is None:
        raise InputError("the target has no tokenizer, and a constraint is about text; drop it")
    reasoning = _reasoning(target, request, ids, isinstance(constraint, Tools))
    late = (*stop_ids, *own[: MAX_STOP_IDS * request.ignore_eos])
    # A grammar is about the bytes of the tokens, the first space included.
    continues = constraint is not None or not _starts_a_turn(target, request)
    stops = _stop_strings(request)
    return Job(request, ids, limit, stop_ids, stops, constraint, reasoning, late, continues)


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _starts_a_turn(target: Target, request: Request) -> bool:
    """Whether the chat template has ended the prompt with the header of a new answer."""
    prompt, frame = request.prompt, target.tokenizer and not request.raw and target.tokenizer.frame
    if isinstance(prompt, str) and frame and frame.has_framed(prompt):
        return frame.question(prompt, bool(request.thinking)).endswith(frame.headers)
    is_text = isinstance(prompt, str) or _is_conversation(prompt)
    return is_text and not request.raw and not request.continue_final_message


def _end_of_calls(target: Target, constraint: Constraint | None) -> list[int]:
    """Not every checkpoint lists the token with which its model waits for a tool."""
    tokenizer = target.tokenizer
    form = tokenizer and isinstance(constraint, Tools) and known_format(tokenizer.template_source)
    ids = tokenizer.encode_framed(form.stop) if tokenizer and form and form.stop else []
    return ids if len(ids) == 1 and ids[0] < target.config.vocab_size else []


def _reasoning(
    target: Target, request: Request, prompt_ids: Sequence[int], calls: bool
) -> Reasoning | None:
    marker, tokenizer = request.reasoning_end, target.tokenizer
    if marker is not None and tokenizer is None:
        raise InputError("the target has no tokenizer to find reasoning_end with; drop it")
    tail = tokenizer.decode(prompt_ids[-MAX_MARKER_LENGTH:]) if tokenizer else ""
    reasoning = None if marker is None else Reasoning(marker)
    if marker is None and tokenizer:
        thinking = _thinks(tokenizer, request) and not request.continue_final_message
        reasoning = template_reasoning(tokenizer.template_source, tail, thinking, calls)
        if request.continue_final_message:
            [last] = conversation_of(request.prompt[-1:])
            reasoning = reasoning or begun_reasoning(last["content"])
    if reasoning is None:
        if request.max_reasoning_tokens is not None:
            raise InputError("a limit on reasoning needs its end; give reasoning_end, or thinking")
        return None
    check_text(reasoning.end, "reasoning_end")
    return None if is_closed(tail, reasoning) else reasoning


def _thinks(tokenizer: Tokenizer, request: Request) -> bool:
    if request.thinking is None:
        return not request.raw and abilities_of(tokenizer).thinks_by_default
    return request.thinking


def _stop_strings(request: Request) -> tuple[str, ...]:
    return (request.stop,) if isinstance(request.stop, str) else tuple(request.stop or ())


def checked_ids(target: Target, values: Any, what: str) -> tuple[int, ...]:
    ids = values.tolist() if hasattr(values, "tolist") else values
    vocab = target.config.vocab_size
    if set(map(type, ids)) == {int} and 0 <= min(ids) <= max(ids) < vocab:
        return tuple(ids)  # The usual case, for which the loop below takes ten times as long.
    for token in ids:
        if not is_integer(token) or not 0 <= token < vocab:
            raise InputError(f"{what} has the token id {token!r}; use ids from 0 to {vocab - 1}")
    return tuple(map(int, ids))


def _encode(
    target: Target, request: Request, constraint: Constraint | None, keep_answers: bool
) -> Sequence[int]:
    prompt = request.prompt
    if not hasattr(prompt, "__len__") or isinstance(prompt, Mapping | bytes):
        raise InputError(
            f"a prompt cannot be of type {type(prompt).__name__}; use text, a list of messages or "
            "a list of token ids"
        )
    if len(prompt) == 0 or (isinstance(prompt, str) and not request.raw and prompt.isspace()):
        return []
    if not isinstance(prompt[0], str | Mapping):
        return cast(Sequence[int], prompt)
    if target.tokenizer is None:
        raise InputError(
            f"{target.name} has no tokenizer; give token ids, as `input_ids` in a prompt file"
        )
    texts = [prompt] if isinstance(prompt, str) else [str(message) for message in prompt]
    if (length := sum(map(len, texts))) > _CHARACTERS_IN_A_TOKEN * target.config.context_length:
        raise InputError(
            f"the prompt has {length:,} characters, and the model's context holds "
            f"{target.config.context_length:,} tokens; shorten it"
        )
    if request.raw:
        if not isinstance(prompt, str):
            raise InputError("messages need the chat template; give text, or do not ask for raw")
        return target.tokenizer.encode(prompt)
    functions = constraint.described() if isinstance(constraint, Tools) else ()
    frame = target.tokenizer.frame
    if isinstance(prompt, str) and frame and frame.has_framed(prompt):
        if request.system is not None or functions:
            raise InputError(
                "the prompt has been through the chat template, so it takes no system message or "
                "tools; give its messages"
            )
        thinking = _thinks(target.tokenizer, request)
        return target.tokenizer.encode_framed(frame.question(prompt, thinking))
    chat = Chat.of(
        target.tokenizer,
        call_spelling(target.tokenizer.template_source),
        prompt,
        request.system,
        request.thinking,
        functions,
        request.template_options,
    )
    if request.continue_final_message:
        return chat.continued_ids()
    return chat.ids(chat.messages) if keep_answers else chat.prompt_ids()
