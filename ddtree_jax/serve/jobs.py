"""From a request's fields to the engine's jobs, one for each choice."""

import dataclasses
import re
import secrets
from collections.abc import Iterator
from typing import Any

from ddtree_jax.engine.guided import steering_for
from ddtree_jax.engine.request import Job, Request, prepare
from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import digest
from ddtree_jax.grammar import Choice, Constraint, JsonSchema, Lark, Regex, Tools
from ddtree_jax.grammar.vocabulary import template_of
from ddtree_jax.serve.bodies import Body, ChatBody, CompletionBody, NamedTool
from ddtree_jax.serve.errors import ApiError, refusal
from ddtree_jax.serve.settings import Settings
from ddtree_jax.targets.target import Target

_SAME_NAMES = (
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty"),
    *("repetition_penalty", "stop", "min_tokens", "ignore_eos"),
)
_OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "stop_ids": "stop_token_ids",
    "template_options": "chat_template_kwargs",
}


def completion_jobs(target: Target, body: CompletionBody, client: str | None) -> list[Job]:
    if not body.max_tokens and not body.echo:
        raise refusal("max_tokens can be 0 only with echo; use at least 1", "max_tokens")
    limit = body.max_tokens or 1  # The prompt's pass gives a token, wanted or not.
    settings: dict[str, Any] = _shared(target, body, client, []) | {
        "max_new_tokens": limit,
        "logprobs": body.logprobs,
        "prompt_logprobs": body.logprobs if body.echo else None,
    }
    requests = (Request(prompt, raw=True, **settings) for prompt in body.prompts)
    return [job for request in requests for job in _samples(target, request, body.n)]


def chat_jobs(target: Target, body: ChatBody, client: str | None, server: Settings) -> list[Job]:
    if body.messages[-1].role == "assistant":
        raise refusal("an answer cannot be continued; end with another role's message", "messages")
    if body.top_logprobs and not body.logprobs:
        raise refusal("top_logprobs needs logprobs; set that to true", "top_logprobs")
    usual = min(server.default_max_tokens, target.config.context_length)
    request = Request(
        [message.model_dump(exclude_none=True) for message in body.messages],
        max_new_tokens=body.max_completion_tokens or body.max_tokens or usual,
        logprobs=body.top_logprobs if body.logprobs else None,
        system=server.system,
        reasoning_end=server.reasoning_end,
        max_reasoning_tokens=body.thinking_token_budget,
        **_template_settings(target, body, server.thinking),
        **_shared(target, body, client, _tools(body)),
    )
    return _samples(target, request, body.n)


def refusal_of(message: str) -> ApiError:
    """The engine's complaint, with the API's names for its fields."""
    message = re.sub(r"\w+", lambda word: _OTHER_NAMES.get(word[0], word[0]), message)
    is_too_long = message.startswith("the prompt has") and "context holds" in message
    return ApiError(400, message, "context_length_exceeded" if is_too_long else None)


def _samples(target: Target, request: Request, count: int) -> list[Job]:
    try:
        job = prepare(target, request)
        steering_for(target, job)  # The grammar is kept, so the engine's thread need not wait.
    except InputError as error:
        raise refusal_of(str(error)) from None
    requests = (dataclasses.replace(job.request, sample=sample) for sample in range(count))
    return [dataclasses.replace(job, request=each) for each in requests]


def _shared(
    target: Target, body: Body, client: str | None, tools: list[Constraint]
) -> dict[str, Any]:
    constraints = [*tools, *_formats(body)]
    if len(constraints) > 1:
        raise refusal("an answer takes one of tools, response_format and structured_outputs")
    if constraints and body.stop_token_ids:
        raise refusal("stop_token_ids cannot end a constrained answer; drop one of the two")
    own_stops = () if body.ignore_eos else target.stop_ids
    return {name: getattr(body, name) for name in _SAME_NAMES} | {
        "seed": secrets.randbits(63) if body.seed is None else body.seed,
        "logit_bias": {int(token): bias for token, bias in body.logit_bias.items()} or None,
        "stop_ids": [*own_stops, *body.stop_token_ids] if body.stop_token_ids else None,
        "constraint": constraints[0] if constraints else None,
        # A reused prefix shows in the usage and the timing, and so confirms a guess at a prompt.
        "cache_salt": digest([client, body.user, body.safety_identifier, body.cache_salt]),
    }


def _formats(body: Body) -> Iterator[Constraint]:
    if form := body.response_format:
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise refusal("the type json_schema and the key json_schema go together; give both")
        if form.type != "text":
            yield JsonSchema(
                form.json_schema.definition if form.json_schema else {"type": "object"}
            )
    if outputs := body.structured_outputs:
        given: list[Any] = [outputs.definition, outputs.regex, outputs.choice, outputs.grammar]
        kinds = zip((JsonSchema, Regex, Choice, Lark), given, strict=True)
        yield from (kind(value) for kind, value in kinds if value is not None)


def _tools(body: ChatBody) -> list[Constraint]:
    choice = body.tool_choice
    if body.tools:
        chosen = choice.model_dump() if isinstance(choice, NamedTool) else choice
        return [Tools(body.tools, chosen, body.parallel_tool_calls)]
    if choice not in ("auto", "none"):
        raise refusal("tool_choice asks for a call, and there are no tools; give some", "tools")
    return []


def _template_settings(target: Target, body: ChatBody, thinking: bool) -> dict[str, Any]:
    options = dict(body.chat_template_kwargs)
    if effort := body.reasoning_effort:
        if target.tokenizer and "reasoning_effort" in template_of(target.tokenizer):
            options["reasoning_effort"] = effort
        elif effort != "none":
            raise refusal(
                "this model's chat template has no reasoning_effort; to turn reasoning on, give "
                'chat_template_kwargs {"enable_thinking": true}',
                "reasoning_effort",
            )
        thinking = effort != "none"
    thinking = options.pop("enable_thinking", options.pop("thinking", thinking))
    return {"thinking": thinking, "template_options": options or None}
