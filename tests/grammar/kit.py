"""Small byte-level tokenizers, and ways to ask a guide about texts."""

import functools
import string

import numpy as np
import tokenizers

from ddtree_jax.grammar.guide import Guide
from ddtree_jax.grammar.tools import as_constraint
from ddtree_jax.grammar.vocabulary import contains, unpack, vocabulary_of
from ddtree_jax.text.reasoning import Reasoning
from ddtree_jax.text.tokenizer import Tokenizer

STOP = 0
CHAT = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:"
# Ġ is a space and Ċ a newline.
_SMALL = string.ascii_lowercase + string.digits + '{}[]":,.-_<>/=\\ĠĊ'
_MERGES = ('{ "', '" :', 'Ġ "', '" ,', '" }', "t r", "tr u", "tru e", "a m", "n am", "> {", "a b")


@functools.cache
def tokenizer(template=CHAT, special=(), small=False, merges=_MERGES):
    """All bytes and a few longer tokens; with `small`, few enough for the fixture models."""
    level = tokenizers.pre_tokenizers.ByteLevel
    merges = [tuple(merge.split()) for merge in merges]
    words = ["</s>", *special, *(_SMALL if small else sorted(level.alphabet()))]
    words += map("".join, merges)
    model = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, merges))
    model.pre_tokenizer = level(add_prefix_space=False, use_regex=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    model.add_special_tokens(["</s>", *special])
    return Tokenizer(model, template)


def vocabulary(*arguments):
    """Its last rows are padding."""
    return vocabulary_of(tokenizer(*arguments), 300)


def guide(constraint, words=None, reasoning_end=None, **limit):
    reasoning = reasoning_end and Reasoning(reasoning_end)
    return Guide(words or vocabulary(), as_constraint(constraint), [STOP], reasoning, **limit)


def legal(options):
    return np.flatnonzero(unpack(options.mask)).tolist()


def accepts(guide, text):
    """Whether some spelling of the text, and then a stop, is legal."""
    pieces = guide.vocabulary.pieces

    def goes_on(path, rest):
        options = guide.after(path)
        if not rest:
            return contains(options.mask, STOP)
        fitting = [t for t in legal(options) if t != STOP and rest.startswith(pieces[t])]
        return any(goes_on((*path, t), rest[len(pieces[t]) :]) for t in fitting)

    return goes_on((), text.encode())


def ramble(guide, random, limit=400):
    """A random legal text that tends to close what it opens; None if it is still going."""
    pieces, text = guide.vocabulary.pieces, b""
    for _ in range(limit):
        tokens = legal(guide.after())
        closing = [t for t in tokens if t == STOP or pieces[t][:1] in b'"}],\n<']
        token = random.choice(closing if closing and random.random() < 0.4 else tokens)
        if token == STOP:
            return text.decode()
        guide.commit([token])
        text += pieces[token]
    return None
