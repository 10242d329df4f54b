"""Prompt files, through one reader for every command."""

import codecs
import contextlib
import csv
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import load_data_set

Prompt = str | list[int] | list[dict[str, str]]

# In order of preference, for a row that has several.
FIELDS = (
    *("input_ids", "messages", "conversations", "prompt", "question", "instruction", "turns"),
    *("problem", "text"),
)
_ROLES = {"human": "user", "gpt": "assistant"}
_TITLE_LINES = 10
MAX_FILE_BYTES = 4 * 2**30  # unpacked
MAX_PROMPT_CHARACTERS = 8_000_000
_CHUNK_BYTES = 2**25


class Row(NamedTuple):
    """`constraint` is the object that a JSON row holds under that key, if it has one."""

    prompt: Prompt
    where: str
    constraint: Any = None


def read_prompts(path: str | Path, field: str | None = None) -> list[Row]:
    """Reads JSON Lines, a JSON array, CSV, TSV or a prompt on each line, gzipped or not.

    Args:
        path: A file, or `-` for standard input, or `hub:NAME[:CONFIG][@SPLIT]` for a data set.
        field: The key or column that holds the prompt, if not one of `FIELDS`.
    """
    name = "standard input" if str(path) == "-" else str(path)
    fields = (field.lower(),) if field else FIELDS
    records = _hub(name) if name.startswith("hub:") else _file(path, name, fields)
    rows = [Row(_prompt(r, where, fields), where, _constraint(r)) for r, where in records]
    if not rows:
        raise InputError(f"{name} holds no prompts; add at least one")
    return rows


def _hub(source: str) -> Iterator[tuple[Any, str]]:
    location, _, split = source.removeprefix("hub:").partition("@")
    name, _, configuration = location.partition(":")
    for number, row in enumerate(load_data_set(name, split or "train", configuration or None), 1):
        yield row, f"{source}, row {number}"


def _file(path: str | Path, name: str, fields: tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    text = _decode(_read_bytes(path), name)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        return _table(text, name, fields)
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and _is_json(text)):
        return _json(text, name)
    if suffix != ".txt" and _header(text, name, fields):
        return _table(text, name, fields)
    return ((line.strip(), where) for line, where in _lines(text, name))


def _read_bytes(path: str | Path) -> bytes:
    try:
        with contextlib.ExitStack() as stack:
            file: Any = (
                sys.stdin.buffer if str(path) == "-" else stack.enter_context(open(path, "rb"))
            )
            content = _within_limit(file, path)
        if content.startswith(b"\x1f\x8b"):
            return _within_limit(gzip.GzipFile(fileobj=io.BytesIO(content)), path)
        return content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); fetch it again") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error


def _within_limit(file: Any, path: str | Path) -> bytes:
    parts: list[bytes] = []
    while part := file.read(_CHUNK_BYTES):
        parts.append(part)
        if len(parts) * _CHUNK_BYTES > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB; split it")
    return b"".join(parts)


def _decode(content: bytes, name: str) -> str:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}, is not UTF-8; save the file as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "["))


def _lines(text: str, name: str) -> Iterator[tuple[str, str]]:
    # Not `splitlines`, which also breaks at characters that JSON strings may hold.
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield line, f"{name}, line {number}"


def _json(text: str, name: str) -> Iterator[tuple[Any, str]]:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith("[") and not str(error).startswith("Extra data"):
            raise InputError(f"{name} is not valid JSON ({error}); mend it") from error
    else:
        if isinstance(whole, list) and not all(isinstance(item, int) for item in whole):
            yield from ((item, f"{name}, item {n}") for n, item in enumerate(whole, 1))
        elif whole != []:
            yield whole, f"{name}, line 1"
        return
    for line, where in _lines(text, name):
        try:
            yield json.loads(line), where
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply")
            raise InputError(f"{where} is not valid JSON ({cause}); mend or remove it") from error


def _header(text: str, name: str, fields: tuple[str, ...]) -> tuple[int, str, list[str]] | None:
    """The first line with a known column: the lines above it, its delimiter and its cells."""
    headers = [
        (skipped, delimiter, header)
        for skipped, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES])
        for delimiter in ("\t,;|" if ".tsv" in name.lower() else ",;\t|")
        for header in csv.reader([line[:10_000]], delimiter=delimiter)
        if any(cell.strip().lower() in fields for cell in header)
    ]
    return min(headers, key=lambda found: (found[0], -len(found[2])), default=None)


def _table(text: str, name: str, fields: tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    if not (found := _header(text, name, fields)):
        raise InputError(f"{name} has no column named {_either(fields)}; name one with --field")
    skipped, delimiter, header = found
    body = io.StringIO("".join(text.split("\n", skipped + 1)[skipped + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
    usual_limit = csv.field_size_limit(len(text) + 1)  # `_prompt` has the limit that matters
    try:
        for cells in reader:
            where = f"{name}, line {skipped + 1 + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"{where} has more cells than the header; put its text in quotes")
            if any(cell.strip() for cell in cells):
                yield dict(zip(header, (cell.strip() for cell in cells), strict=False)), where
    except csv.Error as error:
        where = f"{name}, line {skipped + 1 + reader.line_num}"
        raise InputError(f"{where} is not valid CSV ({error}); mend its quotes") from error
    finally:
        csv.field_size_limit(usual_limit)


def _either(fields: tuple[str, ...]) -> str:
    return " or ".join(fields) if len(fields) < 3 else f"{', '.join(fields[:-1])} or {fields[-1]}"


def _prompt(record: Any, where: str, fields: tuple[str, ...]) -> Prompt:
    value, key = record, None
    if isinstance(record, Mapping):
        named = {key.strip().lower(): value for key, value in record.items() if value is not None}
        key = next((field for field in fields if field in named), None)
        if key is None:
            raise InputError(f"{where} has no {_either(fields)}; name the field with --field")
        value = named[key]
        if key == "instruction" and isinstance(value, str) and named.get("input"):
            return f"{value}\n\n{named['input']}"
    if isinstance(value, str) and key not in ("input_ids", "messages", "conversations"):
        if len(value) > MAX_PROMPT_CHARACTERS:
            raise InputError(f"{where} has over {MAX_PROMPT_CHARACTERS:,} characters; shorten it")
        return value
    if isinstance(value, list):
        if all(type(item) is int for item in value):
            return value
        if all(isinstance(item, str) for item in value) and key != "input_ids":
            return str(value[0])  # Later turns follow from answers that the file does not have.
        if all(isinstance(item, Mapping) for item in value):
            return [_message(item, where) for item in value]
    raise InputError(f"{where} holds no text, messages or token ids; mend or remove it")


def _constraint(record: Any) -> Any:
    value = record.get("constraint") if isinstance(record, Mapping) else None
    return value if isinstance(value, Mapping) else None


def _message(item: Mapping[str, Any], where: str) -> dict[str, str]:
    role, content = item.get("role", item.get("from")), item.get("content", item.get("value"))
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(f"{where} has a message without a role or text; mend or remove it")
    return {"role": _ROLES.get(role.lower(), role.lower()), "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
