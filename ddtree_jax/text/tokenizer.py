"""Text to token ids and back, exactly as a checkpoint's `tokenizer.json` says."""

import dataclasses
import datetime
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import digest
from ddtree_jax.text.conversation import Message
from ddtree_jax.text.frame import Frame
from ddtree_jax.text.template import render

# Names that a template option cannot have: the variables that `render_chat` sets, the special
# tokens, and the arguments of transformers' `apply_chat_template`.
_RESERVED = re.compile(
    r"(enable_)?thinking|add_generation_prompt|messages|tools|documents|\w+_tokens?|self"
    r"|conversations?|chat_template|continue_final_message|tokenize|tokenizer_kwargs|return_\w+"
    r"|padding|truncation|max_length"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """A checkpoint's tokenizer and chat template.

    Attributes:
        native: The tokenizers library's own object.
        chat_template: The template's source, or several by name; None if there is none.
        special_tokens: The text of `bos_token`, `eos_token` and so on, which a template can read.
        now: The time that the chat template sees; None for the current time.
    """

    native: tokenizers.Tokenizer = dataclasses.field(repr=False)
    chat_template: str | Mapping[str, str] | None = dataclasses.field(default=None, repr=False)
    special_tokens: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    now: datetime.datetime | None = None

    @property
    def template_source(self) -> str:
        """All of its templates as one text to search; empty if there is none."""
        template = self.chat_template or ""
        return template if isinstance(template, str) else "".join(template.values())

    @functools.cached_property
    def frame(self) -> Frame | None:
        """What the template writes around a turn; None if it takes no plain conversation."""
        try:
            return Frame.of(self.render_chat)
        except InputError:
            return None

    @property
    def end_of_turn_ids(self) -> list[int]:
        """The end-of-text token, and the token with which the template ends an answer."""
        closing = self.frame and self.frame.after_answer
        if closing == "<|end|>" and "<|channel|>" in self.template_source:
            closing = None  # It ends gpt-oss's reasoning too.
        tags = filter(None, [self.special_tokens.get("eos_token"), closing])
        return [ids[0] for ids in map(self.encode_framed, tags) if len(ids) == 1]

    def encode(self, text: str) -> list[int]:
        """The ids of a text, with the special tokens that the tokenizer adds, such as a BOS."""
        return self._encode(text, add_special_tokens=True)

    def encode_framed(self, text: str) -> list[int]:
        """Encodes templated text. No special token is added, as the template writes its own BOS."""
        return self._encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.native.decode(list(token_ids), skip_special_tokens=False))

    def render_chat(
        self,
        messages: Sequence[Message],
        thinking: bool | None = False,
        answered: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """Renders messages unchanged. A user's messages must go through `Chat` instead.

        Args:
            thinking: None leaves the choice to the template.
            answered: Leaves out the generation prompt, which starts the assistant's next turn.
            options: More variables for the template, such as `reasoning_effort`.
        """
        for key in options or ():
            if not isinstance(key, str) or not key.isidentifier() or _RESERVED.fullmatch(key):
                raise InputError(f"{key!r} cannot be an option of the chat template; remove it")
        variables = {**self.special_tokens, **(options or {})}
        if thinking is not None:
            # Kimi's and DeepSeek's templates read the second name.
            variables |= {"enable_thinking": thinking, "thinking": thinking}
        variables |= {"messages": list(messages), "tools": list(tools) if tools else None}
        variables |= {"documents": None, "add_generation_prompt": not answered}
        return render(self._template(has_tools=bool(tools)), variables, self.now)

    def _template(self, has_tools: bool) -> str:
        template = self.chat_template
        if isinstance(template, Mapping):
            template = (has_tools and template.get("tool_use")) or template.get("default")
        if not template:
            raise InputError(
                "the target has no chat template; use --raw (raw=True in Python), or put a "
                "chat_template.jinja in its folder"
            )
        return template

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("the prompt is not valid Unicode; give it in UTF-8") from error
        # Unlike `encode`, this releases the GIL, so a long prompt does not hold up an engine.
        [encoded] = self.native.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoded.ids)


def tokenizer_identity(tokenizer: Tokenizer | None) -> str:
    """A digest of the vocabulary and the chat template. Stored corpora carry it."""
    return digest(tokenizer and [tokenizer.native.get_vocab(), tokenizer.chat_template])
