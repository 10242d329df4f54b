"""Text to token ids and back, through transformers' tokenizers and chat templates."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import ModelFiles
from ddtree_jax.files.storage import digest
from ddtree_jax.layers.config import quiet_transformers, reading

Message = Mapping[str, Any]

_OTHER_FILES = (
    *("chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
)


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


def tokenizer_identity(tokenizer: Tokenizer | None) -> str:
    return digest(tokenizer and [tokenizer.backend.get_vocab(), tokenizer.backend.chat_template])


def load_tokenizer(files: ModelFiles) -> Tokenizer | None:
    if not (files.fetch("tokenizer.json") or files.fetch("tokenizer.model", "vocab.json")):
        return None
    files.fetch("tokenizer_config.json", usual=True)
    files.fetch(*_OTHER_FILES)
    with quiet_transformers(), reading(f"the tokenizer in {files.folder}"):
        from transformers import AutoTokenizer

        return Tokenizer(AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False))
