"""The documents that a drafter learns from, in shards of token ids.

A shard is named by a digest of the rows that it was made from. So a killed run, a longer prompt
file and another run all reuse the shards that exist.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from ddtree_jax.errors import InputError
from ddtree_jax.files.storage import claim_folder, digest, read_manifest
from ddtree_jax.files.tensors import DamagedError, read_header, write_tensors
from ddtree_jax.progress import log
from ddtree_jax.targets.target import Target, routing_of
from ddtree_jax.text.tokenizer import tokenizer_identity

VERSION = 2
SHARD_DOCUMENTS = 64

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""Converts the settings in an older manifest, as `claim_folder` takes it."""


class Document(NamedTuple):
    """The token ids of a text, and a mask of its answers' tokens, which alone are labels."""

    tokens: np.ndarray
    is_answer: np.ndarray


def identity(target: Target) -> dict[str, str]:
    """Digests of a target and its tokenizer, which ignore its name, precision and mesh."""
    return {"target": target.identity(), "tokenizer": tokenizer_identity(target.tokenizer)}


@dataclasses.dataclass(frozen=True)
class Shards:
    """A folder of shards that one target wrote: a corpus, or a cache of features.

    Attributes:
        origin: A digest of the folder's manifest. Each shard's checksum covers it, so a shard from
            another folder counts as damaged.
    """

    folder: Path
    origin: str

    @classmethod
    def claim(
        cls, target: Target, folder: Path, kind: str, upgrade: Upgrade, **settings: Any
    ) -> "Shards":
        """Marks a new folder as this target's, or checks that an existing one is."""
        settings |= routing_of(target)
        claim_folder(folder, kind, VERSION, identity(target) | settings, settings, upgrade)
        return cls(folder, digest(read_manifest(folder, kind, VERSION)))

    @classmethod
    def for_corpus(cls, target: Target, folder: Path, upgrade: Upgrade = dict) -> "Shards":
        return cls.claim(target, folder, "corpus", upgrade, stop_ids=target.stop_ids)

    def path(self, name: str) -> Path:
        return shard_path(self.folder, name)

    def write(self, name: str, arrays: Mapping[str, np.ndarray], label: str = "") -> None:
        """Writes a shard whose checksum also covers the folder, its name and `label`."""
        write_tensors(self.path(name), arrays, self.origin + name + label)

    def verify(self, name: str, size: int | None, label: str = "") -> None:
        """Raises `DamagedError` unless the shard has the checksum that `write` gave it.

        Args:
            size: How many documents or tokens it should hold, if that is known. A checksum makes
                it needless; it is for subclasses that read shards without one.
            label: As given to `write`.
        """
        header = read_header(self.path(name))
        header.verify(self.origin + name + label)
        if not header.checksum:
            raise DamagedError("its content is wrong")

    def has(self, name: str, size: int | None, label: str = "") -> bool:
        """Whether a shard exists and passes `verify`. A damaged one gets a warning."""
        if not (path := self.path(name)).exists():
            return False
        try:
            self.verify(name, size, label)
        except (DamagedError, InputError) as error:
            log.warning("making %s again, since it is damaged (%s)", path, error.__cause__ or error)
            return False
        return True


def shard_path(folder: Path, name: str) -> Path:
    return folder / f"{name}.safetensors"


def arrays_of(documents: Sequence[Document]) -> dict[str, np.ndarray]:
    """The arrays in which a shard stores these documents."""
    return {
        "tokens": np.concatenate([d.tokens for d in documents]).astype(np.int32),
        "is_answer": np.concatenate([d.is_answer for d in documents]),
        "lengths": np.array([len(d.tokens) for d in documents], np.int32),
    }


def read_documents(folder: Path, target: Target) -> Iterator[Document]:
    """Reads every document of a corpus folder or a run folder.

    Any target with the same tokenizer may have written them.
    """
    folder = folder / "corpus" if (folder / "corpus").is_dir() else folder
    manifest = _, made_with = read_manifest(folder, "corpus", VERSION)
    if made_with.get("tokenizer") != tokenizer_identity(target.tokenizer):
        raise InputError(f"{folder} was made with another tokenizer; use this target's own corpus")
    for path in sorted(folder.glob("*.safetensors")):
        try:
            read_header(path).verify(digest(manifest) + path.stem)
        except DamagedError as error:
            raise InputError(f"{path} is damaged ({error}); run its training again") from error
        yield from documents_in(path)


def documents_in(shard: Path) -> Iterator[Document]:
    ends = read_part(shard, "lengths").cumsum()[:-1]
    columns = (np.split(read_part(shard, name), ends) for name in ("tokens", "is_answer"))
    return map(Document, *columns)


def read_part(path: Path, name: str, part: slice = slice(None)) -> np.ndarray:
    """Reads a slice of a shard's array, and closes the file so that memory does not grow."""
    try:
        with safe_open(path, "numpy") as file:
            return np.array(file.get_slice(name)[part])
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is damaged ({error}); run the command again") from error


@dataclasses.dataclass(frozen=True)
class Corpus:
    """An index of the documents in some shards. The tokens stay on disk.

    Attributes:
        shard, offset, length: For each document, its shard and where in it the document lies.
        first_anchor: For each document, the position of its first possible anchor; -1 if it has
            none.
        counts: How often each token id occurs.
    """

    folder: Path
    shards: tuple[str, ...]
    shard: np.ndarray
    offset: np.ndarray
    length: np.ndarray
    first_anchor: np.ndarray
    counts: np.ndarray

    @classmethod
    def open(cls, folder: Path, shards: Sequence[str], vocab_size: int) -> "Corpus":
        index, counts = [], np.zeros(vocab_size, np.int64)
        for number, name in enumerate(shards):
            path = shard_path(folder, name)
            lengths, is_answer = read_part(path, "lengths"), read_part(path, "is_answer")
            counts += np.bincount(read_part(path, "tokens"), minlength=vocab_size)
            starts = lengths.cumsum() - lengths
            anchors = np.append(anchor_positions(is_answer), len(is_answer))
            first = anchors[np.searchsorted(anchors, starts)] - starts
            first[first >= lengths - 1] = -1
            index.append([np.full(len(lengths), number), starts, lengths, first])
        shard, offset, length, first_anchor = np.concatenate(index, axis=1, dtype=np.int64)
        return cls(folder, tuple(shards), shard, offset, length, first_anchor, counts)

    def __len__(self) -> int:
        return len(self.length)

    def __getitem__(self, document: int) -> Document:
        name, part = self.locate(document)
        path = shard_path(self.folder, name)
        return Document(read_part(path, "tokens", part), read_part(path, "is_answer", part))

    def documents(self) -> Iterator[Document]:
        for name in self.shards:
            yield from documents_in(shard_path(self.folder, name))

    def tokens_of(self, shard: str) -> np.ndarray:
        return read_part(shard_path(self.folder, shard), "tokens")

    def locate(self, document: int) -> tuple[str, slice]:
        """The name of a document's shard, and the document's slice of that shard's arrays."""
        start = int(self.offset[document])
        return self.shards[self.shard[document]], slice(start, start + int(self.length[document]))


def anchor_positions(is_answer: np.ndarray) -> np.ndarray:
    """The positions that can be anchors: every token of an answer but its last."""
    return np.flatnonzero(is_answer[:-1] & is_answer[1:])
