"""Stops a message's text from being tokenised as a control token, such as the end of a turn.

Before a template sees a message, a mark is put after each character that could begin a control
token. So in the rendered text, the control tokens that are still whole are the template's own.
"""

import functools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import tokenizers

from ddtree_jax.errors import InputError
from ddtree_jax.text.conversation import REASONING_KEYS, Message
from ddtree_jax.text.reasoning import REASONING_TAGS
from ddtree_jax.text.tokenizer import Tokenizer


def new_mark() -> str:
    """A random sentinel. It is all digits, which survive `tojson`, `upper` and `trim` unchanged."""
    return f"1{secrets.randbelow(10**15):015d}"


_MARK = new_mark()
_MOST_MARKS = 1_000_000  # Each takes 16 bytes in several copies of the text.
# Matches tokens that start another role's turn, which a plain conversation may not contain.
_OTHER_SPEAKER = re.compile(r"response|result|observation|output|system|developer|user", re.I)


class ControlTokens:
    """A tokenizer's special tokens, and the added tokens that its chat template writes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.native.get_added_tokens_decoder()
        turns = _plain_conversation(tokenizer)
        written = tokenizer.template_source + turns
        # Rare characters in ordinary text encode to the unknown token, so it is no control token.
        unknown = getattr(tokenizer.native.model, "unk_token", None)
        if isinstance(tokenizer.native.model, tokenizers.models.Unigram):
            unknown = tokenizer.special_tokens.get("unk_token")
        self._ids = {
            token.content: number
            for number, token in self._added.items()
            if token.special or (_is_tag(token.content) and token.content in written)
            if token.content != unknown or token.content in turns
        }
        self._numbers = frozenset(self._ids.values())
        self._firsts = {text[0] for text in self._ids}
        self._first = re.compile(_any_of(self._firsts))
        self._whole = re.compile(f"(?:{_any_of(self._ids)})(?!{_MARK})")
        ends = [tokenizer.special_tokens.get(name) for name in ("bos_token", "eos_token")]
        within_answer = {
            text
            for text in self._ids
            if text not in turns and text not in ends and not _OTHER_SPEAKER.search(text)
        }
        self._within_answer = re.compile(f"({_any_of([*within_answer, *REASONING_TAGS])})")

    def check_size(self, text: str) -> None:
        """Refuses, before it is escaped, a text that escaping would make very large."""
        if (count := sum(map(text.count, self._firsts))) > _MOST_MARKS:
            raise InputError(
                f"the prompt has {count:,} characters that could begin a control token, such as "
                f"'<'; use at most {_MOST_MARKS:,}"
            )

    def escape(self, value: Any) -> Any:
        """A copy of some JSON data in which no string can become a control token."""
        if isinstance(value, str):
            return self._first.sub(rf"\g<0>{_MARK}", value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def escape_message(self, message: Message) -> Message:
        """As `escape`, but an answer keeps the tokens that a model writes inside its own turn."""
        escaped: dict[str, Any] = self.escape(message)
        if message["role"] == "assistant":
            for key in message.keys() & {"content", *REASONING_KEYS}:
                parts = self._within_answer.split(message[key])
                parts[::2] = self.escape(parts[::2])
                escaped[key] = "".join(parts)
        return escaped

    def encode(self, text: str) -> list[int]:
        """The ids of a text that a template rendered from escaped messages."""
        ids = self._tokenizer.encode_framed(text.replace(_MARK, ""))
        meant = [self._ids[token] for token in self._whole.findall(text)]
        if [number for number in ids if number in self._numbers] == meant:
            return ids
        # Some text became a control token. Encode again, with other names for the real ones.
        renamed, own_ids = self._renamed
        text = self._whole.sub(lambda token: _alias(self._ids[token[0]]), text).replace(_MARK, "")
        [encoded] = renamed.encode_batch_fast([text], add_special_tokens=False)
        return [each for number in encoded.ids for each in own_ids.get(number, [number])]

    @functools.cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """A copy of the tokenizer in which each control token has a secret alias.

        The dict translates the copy's ids to the original's, where they differ.
        """
        native = self._tokenizer.native
        renamed = tokenizers.Tokenizer(native.model)
        renamed.normalizer, renamed.pre_tokenizer = native.normalizer, native.pre_tokenizer
        own_ids = {}
        for text, number in self._ids.items():
            # SentencePiece can also merge characters into a control token, so split it again.
            if native.model.token_to_id(text) == number:
                spelled = map(native.model.tokenize, text if len(text) > 1 else "")
                own_ids[number] = [token.id for tokens in spelled for token in tokens]
        names = {
            number: _alias(number) if number in self._numbers else token.content
            for number, token in self._added.items()
        }
        renamed.add_tokens(
            [
                tokenizers.AddedToken(**token.__getstate__() | {"content": names[number]})
                for number, token in self._added.items()
            ]
        )
        new_ids = {x.content: n for n, x in renamed.get_added_tokens_decoder().items()}
        return renamed, own_ids | {new_ids[name]: [number] for number, name in names.items()}


control_tokens_of = functools.lru_cache(maxsize=8)(ControlTokens)

_ALIAS = new_mark()


def _alias(number: int) -> str:
    return f"<{_ALIAS}:{number}>"


def _is_tag(text: str) -> bool:
    """Whether an added token is markup, and not a word or white space that any text may hold."""
    return len(text.strip()) > 1 and not text[0].isalnum() and not text[0].isspace()


def _any_of(texts: Iterable[str]) -> str:
    """A regex for any of these texts, which prefers the longest as the tokenizer does."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _plain_conversation(tokenizer: Tokenizer) -> str:
    """Renders a short conversation, to find the tokens that start and end each role's turn."""
    roles = ["system", "user", "assistant", "user", "assistant"]
    for start in (0, 1):  # Some templates take no system message.
        try:
            messages = [{"role": role, "content": "text"} for role in roles[start:]]
            return tokenizer.render_chat(messages, answered=True)
        except InputError:
            continue
    return ""
