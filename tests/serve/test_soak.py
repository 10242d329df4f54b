"""Thousands of mixed requests, a tenth of them bad or abandoned."""

import functools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ddtree_jax as dd
from ddtree_jax.grammar import Regex
from tests.serve import kit

# Users and requests. The warm-up has thin stretches, so that every size of batch is compiled.
WARM_UP, SOAK = [(6, 400), (1, 150), (2, 150), (6, 300)], [(6, 500)] * 4
BAD = [{"top_p": 7}, {"prompt": [1] * 5000}, {"structured_outputs": {"regex": "("}}, {"x": 1}]


def good(number):
    """The fields, and the same as `generate`'s settings."""
    draw = random.Random(number)
    text = "shared start " * draw.randrange(4) + "".join(
        draw.choices("abc d", k=draw.randrange(1, 40))
    )
    own = {"seed": number, "temperature": draw.choice([0.0, 1.0])}
    own |= draw.choice([{}, {}, {"stop": "a"}, {"frequency_penalty": 0.5}])
    limit, pattern = draw.randrange(1, 30), f"[a-d]{{{draw.randrange(1, 200)}}}"
    fields, settings = own | {"max_tokens": limit}, own | {"max_new_tokens": limit}
    if "stop" not in own and draw.random() < 0.2:
        fields["extra_body"] = {"structured_outputs": {"regex": pattern}}
        settings["constraint"] = Regex(pattern)
    return f"{text}.", draw.random() < 0.5, draw.random() < 0.5, fields, settings


def ask(server, number):
    if number % 20 == 0:
        body = {"prompt": "ab"} | BAD[number // 20 % len(BAD)]
        assert server.call("/v1/completions", body)[0] == 400
        return None
    if number % 20 == 10:
        with server.send(prompt="ab", max_tokens=400, ignore_eos=True, stream=number % 40 == 10):
            time.sleep(random.Random(number).random() / 50)
        return None
    text, is_chat, stream, fields, _ = good(number)
    if is_chat:
        answer = server.chat(messages=kit.asking(text), stream=stream, **fields)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        return answer.choices[0].message.content
    answer = server.complete(prompt=text, stream=stream, **fields)
    return "".join(chunk.choices[0].text for chunk in (answer if stream else [answer]))


@pytest.mark.exhaustive
def test_the_memory_stays_level_and_no_good_answer_is_lost(tmp_path):
    flags = ("--budget", kit.BUDGET, "--batch-size", 4, "--prefix-cache-bytes", 2**22)
    texts, megabytes = [], []
    with kit.command(tmp_path, *flags, "--warm-up", "none") as (server, _, log):
        for users, count in WARM_UP + SOAK:
            with ThreadPoolExecutor(users) as pool:
                numbers = range(len(texts), len(texts) + count)
                texts += pool.map(functools.partial(ask, server), numbers)
            kit.until(lambda: server.unfinished() == 0)
            megabytes.append(server.figure("process_resident_memory_bytes") / 1e6)
            print(len(texts), megabytes[-1], server.figure("ddtree:compile_seconds"))
        assert server.figure("vllm:request_success_total", "abort") > 0
    assert "Traceback" not in log.read_text()
    kept = {number: good(number) for number in range(len(texts)) if number % 10}
    requests = [dd.Request(x[0], raw=not x[1], **x[-1]) for x in kept.values()]
    wanted = dd.generate(dd.load_target(tmp_path / "target"), None, requests)
    assert [texts[number] for number in kept] == [reply.text for reply in wanted]
    assert max(megabytes[len(WARM_UP) :]) < 1.05 * megabytes[len(WARM_UP) - 1]
