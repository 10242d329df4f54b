"""Text to token ids and back, through transformers' tokenizers and chat templates."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.models.config import quiet_transformers, reading

Message = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    """`backend` is transformers' own object."""

    backend: Any = dataclasses.field(repr=False)

    def encode(self, text: str) -> list[int]:
        """With the special tokens that the tokenizer adds, such as a BOS."""
        return self._encode(text, add_special_tokens=True)

    def encode_chat(
        self,
        messages: Sequence[Message],
        thinking: bool = False,
        answered: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """Ends with the assistant's header, unless the conversation is already `answered`."""
        from jinja2 import TemplateError

        if not self.backend.chat_template:
            raise InputError("the target has no chat template; use --raw (raw=True in Python)")
        try:
            text = self.backend.apply_chat_template(
                list(messages),
                tools=list(tools) if tools else None,
                tokenize=False,
                add_generation_prompt=not answered,
                enable_thinking=thinking,
            )
        except TemplateError as error:
            raise InputError(f"the chat template refused the messages: {error}") from error
        # A template writes its own BOS.
        return self._encode(text, add_special_tokens=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(token_ids), clean_up_tokenization_spaces=False))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError("the prompt is not valid Unicode; give it in UTF-8") from error
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def load_tokenizer(folder: Path) -> Tokenizer | None:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json")
    if not any((folder / name).exists() for name in names):
        return None
    with quiet_transformers(), reading(f"the tokenizer in {folder}"):
        from transformers import AutoTokenizer

        return Tokenizer(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
