"""Through OpenAI's own client, the server gives what plain decoding does."""

import json
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import ddtree_jax as dd
from ddtree_jax.grammar import Choice, Regex, Tools
from tests import cases
from tests.serve import kit
from tests.serve.kit import MODEL, asking, plainly

pytestmark = pytest.mark.slow

SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["ab", "cd"]}, "tame": {"type": "boolean"}},
    "required": ["name", "tame"],
    "additionalProperties": False,
}


def both_ways(server, **fields):
    """The whole answer, and the one that the client puts together from a stream."""
    whole = server.chat(**fields)
    ChatCompletion.model_validate(whole.to_dict())
    state = ChatCompletionStreamState()
    for chunk in server.chat(**fields, stream=True, stream_options={"include_usage": True}):
        ChatCompletionChunk.model_validate(chunk.to_dict())
        state.handle_chunk(chunk)
    return whole, state.current_completion_snapshot


def test_concurrent_requests_give_generates_text(server):
    def ask(seed):
        return both_ways(server, messages=asking(f"ab {seed}"), seed=seed, n=2)

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(ask, range(6)))
    for seed, pair in enumerate(answers):
        wanted = plainly(f"ab {seed}", seed=seed, samples=2, max_new_tokens=20)
        for answer in pair:
            got = [(c.message.content, c.finish_reason) for c in answer.choices]
            assert got == [(reply.text, reply.finish_reason) for reply in wanted]
            assert answer.usage.prompt_tokens == len(wanted[0].prompt_ids)
            assert answer.usage.completion_tokens == sum(len(r.token_ids) for r in wanted)


def test_requests_with_no_seed_draw_their_own_noise(server):
    assert len({server.complete(prompt="ab").choices[0].text for _ in range(5)}) > 1
    choices = server.complete(prompt=["ab"] * 3, n=2, extra_body={"ignore_eos": True}).choices
    assert len({choice.text for choice in choices}) == 6


def test_openais_client_counts_each_streamed_logprob_once(server):
    fields = {"messages": asking("ab"), "seed": 1, "n": 3, "logprobs": True, "max_tokens": 4}
    whole, streamed = (
        [[entry.token for entry in choice.logprobs.content] for choice in answer.choices]
        for answer in both_ways(server, **fields)
    )
    assert streamed == whole


def test_every_sampling_field_reaches_the_engine(server):
    own = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.5, "presence_penalty": 0.3}
    more = {"top_k": 9, "min_p": 0.5, "repetition_penalty": 1.4, "min_tokens": 3}
    more |= {"ignore_eos": True, "seed": 5}
    bias = {0: 2.0, 7: 1.5}
    [wanted] = plainly("ab", raw=True, max_new_tokens=60, logit_bias=bias, **own, **more)
    extra = more | {"return_token_ids": True}
    answer = server.complete(prompt="ab", max_tokens=60, logit_bias=bias, extra_body=extra, **own)
    assert answer.choices[0].token_ids == wanted.token_ids
    assert 0 in wanted.token_ids[:-1]


def test_stops(server):
    [free] = plainly("ab", raw=True, seed=1, max_new_tokens=16)
    stop = free.text[3:6]
    chunks = list(server.complete(prompt="ab", seed=1, stop=stop, stream=True))
    assert "".join(c.choices[0].text for c in chunks) == free.text.partition(stop)[0]
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    token = free.token_ids[4]
    ended = server.complete(prompt="ab", seed=1, extra_body={"stop_token_ids": [token]})
    assert ended.usage.completion_tokens == free.token_ids.index(token) + 1


def test_constraints(server):
    named = {"type": "json_schema", "json_schema": {"name": "cat", "schema": SCHEMA}}
    for fields, constraint in [
        ({"response_format": named}, SCHEMA),
        ({"response_format": {"type": "json_object"}}, {"type": "object"}),
        ({"structured_outputs": {"regex": "[a-c]{5}"}}, Regex("[a-c]{5}")),
        ({"structured_outputs": {"choice": ["no", "yes"]}}, Choice(["no", "yes"])),
    ]:
        [wanted] = plainly("ab", seed=2, constraint=constraint, max_new_tokens=40)
        pair = both_ways(server, messages=asking("ab"), seed=2, max_tokens=40, extra_body=fields)
        assert [answer.choices[0].message.content for answer in pair] == [wanted.text] * 2


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "g"}}])
def test_calls_come_apart_from_text_and_can_be_sent_back(server, choice):
    tools = [{"type": "function", "function": {"name": "g", "parameters": SCHEMA}}]
    [wanted] = plainly("ab", seed=3, constraint=Tools(tools, choice, False), max_new_tokens=120)
    fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "seed": 3}
    for answer in both_ways(server, messages=asking("ab"), max_completion_tokens=120, **fields):
        [only] = answer.choices
        [call] = only.message.tool_calls
        arguments = json.loads(call.function.arguments)
        assert [{"name": call.function.name, "arguments": arguments}] == wanted.tool_calls
        assert (only.finish_reason, (only.message.content or "").strip()) == ("tool_calls", "")
    result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "1"}]}
    history = [*asking("ab"), only.message.model_dump(), result]
    [after] = plainly(history, seed=3, max_new_tokens=20)
    assert server.chat(messages=history, seed=3).choices[0].message.content == after.text


def test_reasoning_comes_apart_and_the_template_gets_its_variables(server):
    variables = {"enable_thinking": True, "mood": "calm"}
    extra = {"chat_template_kwargs": variables, "thinking_token_budget": 6}
    settings = {"thinking": True, "template_options": {"mood": "calm"}, "max_reasoning_tokens": 6}
    [wanted] = plainly("ab", seed=7, max_new_tokens=30, **settings)
    assert kit.pair()[0].tokenizer.decode(wanted.prompt_ids).startswith("calm")
    assert wanted.reasoning
    assert wanted.answer
    for answer in both_ways(server, messages=asking("ab"), seed=7, max_tokens=30, extra_body=extra):
        message = answer.choices[0].message
        assert (message.reasoning, message.content) == (wanted.reasoning, wanted.answer)
        assert message.reasoning_content == wanted.reasoning


def test_echo_scores_a_prompt_as_one_pass_over_it_does(server):
    target, prompts = kit.pair()[0], [[5, 6, 7, 8, 9, 3], [9, 3, 4, 4, 1, 2]]
    logprobs = np.asarray(jax.nn.log_softmax(cases.forward(target, np.array(prompts))[0]))
    fields = {"prompt": prompts, "echo": True, "logprobs": 2, "temperature": 0}
    answer, bare = (server.complete(**fields, max_tokens=limit) for limit in (1, 0))
    for ids, table, choice, alone in zip(
        prompts, logprobs, answer.choices, bare.choices, strict=True
    ):
        scores, text = choice.logprobs, target.tokenizer.decode(ids)
        wanted = table[np.arange(6), [*ids[1:], table[-1].argmax()]]
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[1:] == pytest.approx(wanted, abs=1e-4)
        best = [max(top.values()) for top in scores.top_logprobs[1:]]
        assert best == pytest.approx(table.max(-1), abs=1e-4)
        assert "".join(scores.tokens) == choice.text
        assert scores.text_offset == list(range(7))
        assert (alone.text, alone.logprobs.tokens) == (text, scores.tokens[:6])
    assert (bare.usage.prompt_tokens, bare.usage.completion_tokens) == (12, 0)

    pair = both_ways(server, messages=asking("ab"), temperature=0, logprobs=True, top_logprobs=2)
    [reply] = plainly("ab", temperature=0.0, max_new_tokens=20, logprobs=2)
    for answer in pair:
        content = answer.choices[0].logprobs.content
        wanted = [score.logprob for score in reply.logprobs]
        assert [entry.logprob for entry in content] == pytest.approx(wanted, abs=1e-4)
        assert all(entry.top_logprobs[0].token == entry.token for entry in content)
        assert {len(entry.top_logprobs) for entry in content} == {2}


def test_usage_and_metrics_count_the_drafts(server):
    names = ("num_drafts", "num_draft_tokens", "num_accepted_tokens", "num_accepted_tokens_per_pos")

    def figures():
        drafts = [server.figure(f"vllm:spec_decode_{name}_total") for name in names]
        firsts = server.figure("vllm:time_to_first_token_seconds_count")
        return np.array([*drafts, server.figure("vllm:generation_tokens_total"), firsts])

    ids, before = cases.prompts(kit.CASE)[0], figures()
    settings = {"max_new_tokens": 60, "ignore_eos": True, "tree": dd.BestFirst(kit.BUDGET)}
    [reply] = dd.generate(*kit.pair(), [ids], **settings)
    answer = server.complete(
        prompt=ids, max_tokens=60, temperature=0, extra_body={"ignore_eos": True}
    )
    Completion.model_validate(answer.to_dict())
    rounds, details = len(reply.rounds), answer.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == (accepted := 59 - rounds) > 0
    assert details.rejected_prediction_tokens == kit.BUDGET * rounds - accepted
    assert list(figures() - before) == [rounds, kit.BUDGET * rounds, accepted, accepted, 60, 1]


def test_the_model_and_the_health(server):
    assert [model.id for model in server.client.models.list()] == [MODEL]
    assert server.client.models.retrieve(MODEL).max_model_len == 4096
    assert server.call("/health")[0] == 200
