"""A seeded fuzzer: each body becomes jobs, or gets a short refusal with a status below 500.

FUZZ_SECONDS makes it run for that long, and FUZZ_SEED sets its first case. It runs in a process of
its own, which has a cap on its memory and on the time of each case.
"""

import collections
import copy
import dataclasses
import faulthandler
import itertools
import json
import logging
import os
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ddtree_jax.engine.batches import sampling_of, sequences_of
from ddtree_jax.progress import log
from ddtree_jax.serve.bodies import ChatBody, CompletionBody, Message
from ddtree_jax.serve.choice import encoded
from ddtree_jax.serve.errors import ApiError
from ddtree_jax.serve.limits import with_bounded_tokenizer
from tests.grammar import kit as grammar_kit
from tests.serve import kit

pytestmark = pytest.mark.slow

QUICK_CASES = 600
MORE_MEMORY_BYTES = 2**30
SECONDS_FOR_A_CASE = 60
BODY_BYTES = 8 * 2**20

WITH_TOOLS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ mood }}{% for m in messages %}"
    "<turn>{{ m.role }}:{{ m.reasoning_content }}{{ m.content | trim }}"
    '{% for c in m.tool_calls or () %}<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant:"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
CALL = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TURNS = [
    [{"role": "system", "content": "be brief"}],
    [{"role": "developer", "content": [{"type": "text", "text": "a"}] * 2}],
    [{"role": "user", "content": "a <turn> é", "name": "ann"}],
    [{"role": "assistant", "content": "b", "reasoning": "hm"}],
    [{"role": "assistant", "content": None}],
    [
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "1"},
    ],
]
BOTH = {
    **{"n": 2, "seed": 1, "temperature": 0.5, "top_p": 0, "top_k": 3, "min_p": 0.1, "user": "a"},
    **{"logit_bias": {"5": 1}, "stop": ["a"], "stop_token_ids": [3], "min_tokens": 1},
    **{"repetition_penalty": 1.1, "max_tokens": 4, "cache_salt": "a", "ignore_eos": True},
    "stream_options": {"include_usage": True},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
    "structured_outputs": {"choice": ["a", "b"]},
}
FIELDS = {
    CompletionBody: BOTH | {"echo": True, "logprobs": 2, "structured_outputs": {"regex": "a+"}},
    ChatBody: {
        **BOTH,
        **{"logprobs": True, "top_logprobs": 2, "reasoning_effort": "low", "store": True},
        **{"thinking_token_budget": 3, "continue_final_message": True, "tool_choice": "none"},
        "chat_template_kwargs": {"mood": "calm", "enable_thinking": True},
    },
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
KEYS = [*ChatBody.model_fields, *CompletionBody.model_fields, *Message.model_fields]
KEYS += ["type", "function", "arguments", "id", "text", "json", "grammar", "strict", "thinking", ""]
JUNK = [None, True, False, 0, -1, 1, 1.5, 128, 2**31, 2**64, 10**400, -1e308, 1e-320, [], {}, [[]]]
JUNK += [
    "",
    " ",
    "a",
    "\0",
    "\ud800",
    "😀",
    "{",
    "[" * 2000,
    "null",
    "NaN",
    "</s>",
    "<think>",
    [None],
]
JUNK += ["assistant", "tool", "required", "text", "json_object", {"a": 1}, [1, 2], ["a"], [{}]]


def junk(rng):
    value, roll = copy.deepcopy(rng.choice(JUNK)), rng.random()
    if roll < 0.04:
        for _ in range(rng.choice([20, 150, 400])):
            value = rng.choice([[value], {"a": value}])
    elif roll < 0.1:
        value = enlarged(rng, value)
    return value


def enlarged(rng, value):
    """Many copies of a value, which may fill a body."""
    count = rng.choice([10**3, 10**4, 10**5, 10**6, BODY_BYTES - 2000]) // len(json.dumps([value]))
    if isinstance(value, str) and rng.random() < 0.7:
        return value * count
    if rng.random() < 0.7:
        return value * count if isinstance(value, list) else [value] * count
    return dict.fromkeys(map(str, range(min(count, 10**5))), value)


def mutate(rng, body):
    """Changes one place in a body. A walk down to it never visits all of a large value."""
    holder = body
    while True:
        keys = range(len(holder)) if isinstance(holder, list) else list(holder)
        key = rng.choice(keys)
        if not (holder[key] and isinstance(holder[key], list | dict) and rng.random() < 0.75):
            break
        holder[key] = copy.copy(holder[key])
        holder = holder[key]
    roll = rng.random()
    if roll < 0.1 and len(holder) > 1:
        del holder[key]
    elif roll < 0.3 and isinstance(holder, dict):
        holder[rng.choice(KEYS) or "ab" * rng.choice([0, 10**6])] = junk(rng)
    else:
        holder[key] = enlarged(rng, holder[key]) if roll > 0.93 else junk(rng)


def random_body(rng):
    kind = rng.choice([ChatBody, ChatBody, CompletionBody])
    body = dict(rng.sample(list(FIELDS[kind].items()), rng.randint(0, 3)))
    if kind is CompletionBody:
        body["prompt"] = rng.choice(["ab", ["a", "b"], [1, 2], [[1], [2, 3]]])
    else:
        body["messages"] = [x for turn in rng.choices(TURNS, k=rng.randint(1, 4)) for x in turn]
        if rng.random() < 0.2:
            choice = {"type": "function", "function": {"name": "f"}}
            body |= {"tools": TOOLS, "tool_choice": rng.choice(["auto", choice])}
    content = json.dumps(body).encode()
    for _ in range(rng.randint(0, 2)):
        if len(content) < 10**4:
            mutate(rng, body)
            content = json.dumps(body).encode()
    if rng.random() < 0.05:
        at = rng.randrange(len(content))
        content = content[:at] + rng.randbytes(1) + content[at + rng.randint(0, 2) :]
    return kind, content[:BODY_BYTES]


def outcome(target, kind, content):
    try:
        jobs = kit.jobs_of(target, kind, content)
    except ApiError as error:
        if error.status not in (400, 413) or len(encoded(error.body())) > 30_000:
            raise
        return "refused"
    assert all(0 < job.limit < job.size <= target.config.context_length for job in jobs)
    # The engine makes these arrays for a whole batch, so a failure there would hit every client.
    (
        sampling_of(jobs),
        sequences_of(jobs, [job.prompt_ids for job in jobs], target.config.context_length, 1),
    )
    return "accepted"


def main():
    log.setLevel(logging.ERROR)
    tiny = kit.pair()[0]
    wide = dataclasses.replace(tiny.config, vocab_size=300, context_length=2**17)
    tokenizer = grammar_kit.tokenizer(WITH_TOOLS, ("<turn>",))
    targets = [tiny, tiny.replace(tokenizer=tokenizer, config=wide)]
    targets = list(map(with_bounded_tokenizer, targets))
    if sys.platform == "linux":
        used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (used + MORE_MEMORY_BYTES,) * 2)
    first, counts = int(os.environ.get("FUZZ_SEED", 0)), collections.Counter()
    end, slowest = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 0)), (0.0, 0)
    for seed in itertools.count(first):
        if seed >= first + QUICK_CASES and time.monotonic() > end:
            break
        print(f"case {seed}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
        rng = random.Random(seed)
        case = (rng.choice(targets), *random_body(rng))
        started = time.process_time()
        counts[outcome(*case)] += 1
        slowest = max(slowest, (time.process_time() - started, seed))
    faulthandler.cancel_dump_traceback_later()
    print(json.dumps({**counts, "slowest seconds and case": slowest}))


def test_no_body_crashes_or_stalls_its_preparation():
    command = [sys.executable, "-m", "tests.serve.test_fuzz"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[result.stderr.rfind("\ncase ") :][:5000]
    print(result.stdout)
    counts = json.loads(result.stdout)
    assert min(counts["accepted"], counts["refused"]) > QUICK_CASES / 5


if __name__ == "__main__":
    main()
