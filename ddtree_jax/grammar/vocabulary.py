"""The target's tokens as bytes, and sets of tokens as bit masks."""

import bisect
import dataclasses
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import tokenizers
from jaxtyping import Bool, Int, UInt32

from ddtree_jax.errors import InputError
from ddtree_jax.grammar import isolation
from ddtree_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Mask = UInt32[np.ndarray, " words"]
"""A set of tokens: token `t` is bit `t % 32` of word `t // 32`."""

_END = "<|end of the grammar|>"


def contains(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


def unpack(mask: Mask) -> Bool[np.ndarray, " tokens"]:
    return np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """A tokenizer's tokens, prepared for grammars.

    It is compared by identity, and `vocabulary_of` makes one for each tokenizer.

    Attributes:
        native: llguidance's tokenizer. Its end-of-text token is an extra one that the target lacks,
            so that each request can have its own stop ids.
        size: How many logits the target has.
        pieces: The bytes of each token that has both a logit and a text.
        template: The chat template's source; empty if there is none.
        recipe: Makes the same vocabulary in the process that compiles grammars.
    """

    native: "LLTokenizer"
    size: int
    pieces: dict[int, bytes]
    template: str
    recipe: isolation.Recipe | None = None

    @functools.cached_property
    def everything(self) -> Mask:
        """The mask of all real tokens, without the ids that only pad the embedding."""
        return self.mask_of(self.pieces)

    @functools.cached_property
    def ordinary(self) -> Mask:
        """The mask of the tokens that are not special and hold only whole UTF-8 characters."""
        return self.mask_of(
            token
            for token, piece in self.pieces.items()
            if piece and piece.decode(errors="ignore").encode() == piece
            if not self.native.is_special_token(token)
        )

    @functools.cached_property
    def newlines(self) -> dict[int, int]:
        """Tokens that are only one or two newlines, each with its length."""
        return {t: len(piece) for t, piece in self.pieces.items() if piece in (b"\n", b"\n\n")}

    @functools.cached_property
    def marks(self) -> Mask:
        """Tokens that are one ASCII character other than a letter or a digit."""
        single = ((token, piece) for token, piece in self.pieces.items() if len(piece) == 1)
        return self.mask_of(t for t, piece in single if piece.isascii() and not piece.isalnum())

    @functools.cached_property
    def quotes(self) -> Int[np.ndarray, " tokens"]:
        """Tokens that start with a double quote."""
        return np.array([t for t, piece in self.pieces.items() if piece.startswith(b'"')], int)

    @functools.cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((piece.lstrip(), token) for token, piece in self.pieces.items())

    def starting_with(self, text: bytes) -> list[int]:
        """The tokens that start with a text, after any white space."""
        first = bisect.bisect_left(self._sorted, (text,))
        end = bisect.bisect_right(self._sorted, text, first, key=lambda x: x[0][: len(text)])
        return [token for _, token in self._sorted[first:end]]

    def mask_of(self, tokens: Iterable[int]) -> Mask:
        chosen = np.zeros(self.size + -self.size % 32, bool)
        chosen[list(tokens)] = True
        return np.packbits(chosen, bitorder="little").view(np.uint32)

    def spell(self, text: bytes) -> list[int]:
        """Tokenises a text. The result is empty unless it decodes to exactly that text."""
        tokens = self.native.tokenize_bytes(text, parse_special=True)
        return tokens if b"".join(self.pieces.get(t, b"") for t in tokens) == text else []


@functools.lru_cache(maxsize=4)
def vocabulary_of(tokenizer: Tokenizer, size: int) -> Vocabulary:
    described = (tokenizer.native.to_str(), size, tokenizer.template_source)
    recipe = functools.partial(_with_masks, *described)
    isolation.preload(recipe)
    return dataclasses.replace(_built(*described), recipe=recipe)


def _with_masks(tokenizer_json: str, size: int, template: str) -> Vocabulary:
    """Builds the vocabulary in the helper process, with the masks that its forks all need."""
    vocabulary = _built(tokenizer_json, size, template)
    _ = vocabulary.everything, vocabulary.ordinary, vocabulary.marks
    return vocabulary


def _built(tokenizer_json: str, size: int, template: str) -> Vocabulary:
    from llguidance import LLTokenizer, TokenizerWrapper

    extended = tokenizers.Tokenizer.from_str(tokenizer_json)
    ids = sorted(set(extended.get_vocab().values()))
    extended.add_special_tokens([_END])
    end = extended.get_vocab()[_END]
    width = max(size, ids[-1] + 1, end + 1)
    try:
        native = LLTokenizer(extended.to_str(), n_vocab=width, eos_token=end)
    except ValueError as error:
        if "decoder" not in str(error):
            raise InputError(f"llguidance cannot read the target's tokenizer: {error}") from error
        native = LLTokenizer(TokenizerWrapper(_WholeCharacters(extended, width)))
    pieces = {token: native.decode_bytes([token]) for token in ids if token < size}
    return Vocabulary(native, size, pieces, template)


class _WholeCharacters:
    """Adapts a tokenizer without single-byte tokens, which llguidance cannot read directly."""

    bos_token_id = None

    def __init__(self, backend: Any, width: int) -> None:
        self._backend = backend
        self.eos_token_id = backend.token_to_id(_END)
        added = backend.get_added_tokens_decoder()
        unused = set(range(width)) - set(backend.get_vocab().values())
        self.special_token_ids = sorted(unused | {t for t in added if added[t].special})
        self.tokens = [b"<[%d]>" % t if t in unused else self._piece(t) for t in range(width)]

    def _piece(self, token: int) -> bytes:
        # A decoder may drop the space that starts a text, so take what a second copy adds.
        once, twice = (self._backend.decode([token] * n, skip_special_tokens=False) for n in (1, 2))
        return str(twice[len(once) :]).encode()

    def __call__(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)
