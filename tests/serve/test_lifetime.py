"""Clients that leave or dawdle, a full queue, a broken engine, and the end of the process."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ddtree_jax.serve import jobs, preparer
from tests.serve import kit
from tests.serve.kit import held, plainly, until

pytestmark = pytest.mark.slow

LONG = {"prompt": "ab", "max_tokens": 400, "ignore_eos": True}


def assert_answers(server):
    [wanted] = plainly("cd", raw=True, seed=1, max_new_tokens=16)
    assert server.complete(prompt="cd", seed=1).choices[0].text == wanted.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_gets_no_further_step(stream):
    with held() as (server, turnstile):
        with server.send(**LONG, stream=stream):
            turnstile.allow(2)
            until(lambda: turnstile.arrivals == 3)
        until(lambda: not server.inbox.empty())
        turnstile.allow(2)  # the one that it had begun, and the one that reports
        until(lambda: server.figure("vllm:request_success_total", "abort") == 1)
        assert (turnstile.arrivals, server.unfinished()) == (4, 0)


def test_a_full_queue_refuses_and_then_has_room_again():
    with held(max_queue=1) as (server, turnstile):
        with server.send(**LONG, n=3):
            until(lambda: server.unfinished() == 3)
            with pytest.raises(openai.RateLimitError):
                server.complete(prompt="ab", n=3)
            # Requests for one choice still find room, until there are too many requests.
            with server.send(**LONG), server.send(**LONG):
                until(lambda: server.unfinished() == 5)
                with pytest.raises(openai.RateLimitError):
                    server.complete(prompt="ab")
        turnstile.allow()
        until(lambda: server.unfinished() == 0)
        assert_answers(server)


@pytest.mark.parametrize("many", [{"n": 12}, {"prompt": ["ab"] * 12}])
def test_a_request_for_many_choices_takes_turns_with_the_others(many):
    with held() as (server, turnstile), server.send(**LONG | {"max_tokens": 4} | many):
        until(lambda: server.unfinished() == 12)
        with server.send(prompt="cd", max_tokens=1):
            until(lambda: server.unfinished() == 13)
            turnstile.allow()
            until(lambda: server.unfinished() == 0)
    assert server.ended.index(12) <= 2 * kit.ROWS


def test_a_client_with_many_requests_takes_turns_with_another():
    with held() as (server, turnstile), contextlib.ExitStack() as connections:
        for count, user in enumerate(["ann"] * 12 + ["bob"], 1):
            connections.enter_context(server.send(**LONG | {"max_tokens": 4}, user=user))
            until(lambda count=count: server.unfinished() == count)
        turnstile.allow()
        until(lambda: server.unfinished() == 0)
    assert server.ended.index(12) <= 2 * kit.ROWS + 1


def test_stalled_preparations_hold_up_neither_another_request_nor_a_shutdown(monkeypatch):
    stalled, release, steering_for = [], threading.Event(), jobs.steering_for

    def stalling(target, job):
        if job.constraint:
            stalled.append(job)
            release.wait(kit.PATIENCE)
        return steering_for(target, job)

    monkeypatch.setattr(jobs, "steering_for", stalling)
    monkeypatch.setattr(preparer, "_SECONDS_OF_GRACE", 0)
    slow = {"prompt": "ab", "structured_outputs": {"regex": "a"}}
    with ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as cleanup:
        cleanup.callback(release.set)
        with kit.serving() as server:
            waiting = [pool.submit(server.call, "/v1/completions", slow) for _ in range(4)]
            until(lambda: len(stalled) == 4)
            assert_answers(server)
            assert server.complete(prompt="ab", max_tokens=1, user="a" * 10**5).choices
        assert [each.result()[0] for each in waiting] == [503] * 4


def test_a_client_that_never_reads_stalls_nobody(server):
    before = server.figure("vllm:request_success_total", "length")
    # Several times what the connection and uvicorn can hold.
    with server.send(**LONG, stream=True, n=6):
        until(lambda: server.figure("vllm:request_success_total", "length") == before + 6)
        assert_answers(server)


def test_a_broken_step_fails_its_answers_and_the_server_goes_on():
    plan = iter([False, True, True])

    def before_step():
        if next(plan, False):
            raise RuntimeError("planted")

    with kit.serving(before_step) as server:
        chunks = server.complete(prompt="ab", stream=True, extra_body={"ignore_eos": True})
        next(chunks)
        with pytest.raises(openai.APIError, match="the engine failed"):
            list(chunks)
        with pytest.raises(openai.InternalServerError):
            server.complete(prompt="ab")
        assert_answers(server)
        assert server.unfinished() == 0


def test_the_command_warms_up_logs_no_prompt_and_finishes_its_answers_on_sigterm(tmp_path):
    flags = ("--budget", kit.BUDGET, "--shape", "best-first", "--batch-size", 1)
    with kit.command(tmp_path, *flags) as (server, process, log):
        warmed = server.figure("ddtree:compile_seconds")
        assert_answers(server)
        assert server.figure("ddtree:compile_seconds") == warmed > 0
        assert server.call("/v1/completions", {"prompt": "private", "top_p": 2})[0] == 400
        fields = {"prompt": "private", "seed": 1, "extra_body": {"ignore_eos": True}}
        chunks = server.complete(**fields, max_tokens=480, stream=True)
        text = next(chunks).choices[0].text
        process.send_signal(signal.SIGTERM)
        text += "".join(chunk.choices[0].text for chunk in chunks)
        assert process.wait(kit.PATIENCE) == 0
    assert text == plainly("private", raw=True, seed=1, ignore_eos=True, max_new_tokens=480)[0].text
    assert "private" not in log.read_text()
    assert "Traceback" not in log.read_text()
