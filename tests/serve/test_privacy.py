"""A client's usage shows nothing of another's text, and a second turn still reuses its prefix."""

import pytest

from ddtree_jax.grammar.compiling import compiled
from tests.serve import kit
from tests.serve.kit import asking

pytestmark = pytest.mark.slow

SECRET = "my pin is 4719, remember it."
THINKING = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 12}
# The tiny model then writes letters that read back as the same tokens.
LETTERS = {"structured_outputs": {"regex": "[w-z]{12}"}}


def rewinding():
    """A target with no sliding window, so that any start of a cached text could be reused."""
    return kit.pair("qwen3")[0], None


@pytest.fixture(scope="module")
def server():
    with kit.serving(models=rewinding()) as reached:
        yield reached


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def length(text):
    return len(kit.pair()[0].tokenizer.encode(text))


def probe(server, messages, **extra):
    return cached(server.chat(messages=messages, max_tokens=1, extra_body=extra))


def answered(server, messages, **extra):
    """The conversation with the server's answer, and the length of its prompt."""
    answer = server.chat(messages=messages, max_tokens=40, extra_body=LETTERS | extra)
    said = {"role": "assistant", "content": answer.choices[0].message.content}
    return [*messages, said], answer.usage.prompt_tokens


@pytest.mark.parametrize("extra", [{}, {"user": "ann"}, {"safety_identifier": "ann"}])
def test_no_part_of_an_exchange_is_confirmed(server, extra):
    (question, answer), _ = answered(server, asking(SECRET), **extra)
    most = answer | {"content": answer["content"][:-1]}
    guesses = [asking(SECRET[:12]), [question], [question, most, *asking("?")]]
    assert [probe(server, guess, **extra) for guess in guesses] == [0, 0, 0]
    raw = f"user:{SECRET}\nassistant:{most['content']}"
    assert cached(server.complete(prompt=raw, max_tokens=1, extra_body=extra)) == 0


def test_a_second_turn_reuses_the_first_and_learns_nothing_of_anothers_second_turn(server):
    first, read = answered(server, asking("Hello, who are you?"))
    reused = probe(server, [*first, *asking(SECRET)])
    assert read + 11 <= reused <= read + 12
    assert probe(server, [*first, *asking(SECRET)]) == reused
    assert probe(server, [*first, *asking(SECRET)], user="bob") == 0


def test_a_turn_that_the_template_writes_anew_reuses_the_prompt_and_hides_the_reasoning(server):
    asked = asking("What are you thinking of?")
    answer = server.chat(messages=asked, max_tokens=60, seed=7, extra_body=LETTERS | THINKING)
    message, read = answer.choices[0].message, answer.usage.prompt_tokens
    assert len(message.reasoning) > 8
    said = {"role": "assistant", "content": [{"type": "text", "text": f" {message.content}"}]}
    assert read - 9 <= probe(server, [*asked, said, *asking("?")], **THINKING) < read
    raw = f"user:{asked[0]['content']}\nassistant:<think>{message.reasoning[:-1]}"
    assert cached(server.complete(prompt=raw, max_tokens=1)) == 0


def test_an_exchange_is_no_proof_without_the_templates_variables(server):
    first, _ = answered(server, asking("Hello"), chat_template_kwargs={"mood": SECRET})
    assert probe(server, [*first, *asking("?")], chat_template_kwargs={"mood": SECRET[:20]}) == 0


def test_a_completion_goes_on_from_its_text_or_its_ids(server):
    text = server.complete(prompt=f"{SECRET}!", seed=1, max_tokens=6).choices[0].text
    assert cached(server.complete(prompt=f"{SECRET}!{text}?", max_tokens=1)) >= length(SECRET) - 1
    ids, more = list(range(3, 23)), {"return_token_ids": True, "min_tokens": 1}
    new = server.complete(prompt=ids, max_tokens=1, extra_body=more).choices[0].token_ids
    assert [
        cached(server.complete(prompt=x, max_tokens=1)) for x in ([*ids, *new, 5], ids[:-1])
    ] == [20, 0]


def test_requests_that_wait_together_share_nothing_but_the_choices_of_one_do():
    with kit.held(models=rewinding()) as (server, turnstile):
        asked = {"prompt": SECRET, "max_tokens": 1}
        with server.send(**asked), server.send(**asked), server.send(**asked):
            kit.until(lambda: server.unfinished() == 3)
            turnstile.allow()
            kit.until(lambda: server.unfinished() == 0)
        assert server.figure("vllm:prefix_cache_hits_total") == 0
        server.complete(prompt=f"A: {SECRET}", max_tokens=1, n=3)
        assert server.figure("vllm:prefix_cache_hits_total") == 2 * (length(f"A: {SECRET}") - 1)


def test_a_grammar_is_compiled_once_for_each_request_unless_sharing_is_asked_for(server):
    def compilations(**extra):
        before, secret = compiled.cache_info().misses, {"choice": [SECRET, "no"]}
        server.complete(
            prompt="a", n=2, max_tokens=1, extra_body={"structured_outputs": secret} | extra
        )
        return compiled.cache_info().misses - before

    assert [compilations(), compilations()] == [1, 1]
    assert [compilations(cache_salt="ours"), compilations(cache_salt="ours")] == [1, 0]


def test_wider_sharing_is_asked_for(server):
    probe(server, asking(SECRET), cache_salt="ours")
    guess, shared = asking(SECRET[:12]), length(f"user:{SECRET[:12]}") - 1
    reused = [probe(server, guess, cache_salt=salt) for salt in ("ours", "theirs", "")]
    assert reused == [shared, 0, 0]
    with kit.serving(models=rewinding(), share_prefixes=True) as trusting:
        probe(trusting, asking(SECRET))
        assert (probe(trusting, guess), probe(trusting, guess, user="bob")) == (shared, 0)
