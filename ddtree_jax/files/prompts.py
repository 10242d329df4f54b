"""Prompt files, through one reader for every command."""

import codecs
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
from ddtree_jax.files.hub import HUB, hub_records

Prompt = str | list[int] | list[dict[str, str]]

# In order of preference, for a row that has several.
FIELDS = (
    *("input_ids", "messages", "conversations", "prompt", "question", "instruction", "turns"),
    *("problem", "text"),
)
_ROLES = {"human": "user", "gpt": "assistant"}
_TITLE_LINES = 10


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
    records = hub_records(name) if name.startswith(HUB) else _file(path, name, fields)
    rows = [Row(_prompt(r, where, fields), where, _constraint(r)) for r, where in records]
    if not rows:
        raise InputError(f"{name} holds no prompts; add at least one")
    return rows


def _file(path: str | Path, name: str, fields: tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    text = _decode(_read_bytes(path), name)
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix in (".csv", ".tsv"):
        return _table(text, name, fields)
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix != ".txt" and _is_json(text)):
        return _json(text, name)
    return ((line.strip(), where) for line, where in _lines(text, name))


def _read_bytes(path: str | Path) -> bytes:
    try:
        content = sys.stdin.buffer.read() if str(path) == "-" else Path(path).read_bytes()
        return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); fetch it again") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error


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


def _table(text: str, name: str, fields: tuple[str, ...]) -> Iterator[tuple[Any, str]]:
    """The header is the first line with a known column, and it shows the delimiter too."""
    lines = text.split("\n")
    headers = [
        (skipped, -len(header), delimiter, header)
        for skipped, line in enumerate(lines[:_TITLE_LINES])
        for delimiter in ("\t,;|" if ".tsv" in name.lower() else ",;\t|")
        for header in csv.reader([line[:10_000]], delimiter=delimiter)
        if any(cell.strip().lower() in fields for cell in header)
    ]
    if not headers:
        raise InputError(f"{name} has no column named {_either(fields)}; name one with --field")
    skipped, _, delimiter, header = min(headers, key=lambda candidate: candidate[:2])
    body = io.StringIO("\n".join(lines[skipped + 1 :]))
    reader = csv.reader(body, delimiter=delimiter, strict=True, skipinitialspace=True)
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
    if not isinstance(role, str) or not isinstance(content, str):
        raise InputError(f"{where} has a message without a role or text; mend or remove it")
    return {"role": _ROLES.get(role.lower(), role.lower()), "content": content}
