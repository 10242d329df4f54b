"""Reads prompt files, for every command."""

import ast
import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ddtree_jax.errors import InputError, either
from ddtree_jax.files.records import TWICE, Record, read_records, unique
from ddtree_jax.text.conversation import (
    KEYS,
    ROLES,
    Message,
    conversation_of,
    function_of,
    is_answer,
    is_message,
)

Prompt = str | list[int] | list[Message]

# In order of preference, for a row that has several.
FIELDS = (
    *("input_ids", "messages", "conversations", "prompt", "question", "instruction", "turns"),
    *("problem", "text", "conversation"),
)
MAX_PROMPT_CHARACTERS = 8_000_000

_NEVER_TEXT = ("input_ids", "messages", "conversations")
# In order of preference: MATH has both the whole `solution` and its short `answer`.
_ANSWERS = ("completion", "response", "output", "solution", "answer", "chosen")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_MASKS = ("loss_mask", "assistant_masks", "completion_mask")
_IGNORED_LABEL = -100
_STRING_OR_GAP = re.compile(r"""('(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+")|(?<=\})\s+(?=\{)""")
_PYTHON_CHAT = re.compile(r"\s*\[\{'(role|content|from)':")


class Row(NamedTuple):
    """One row of a prompt file.

    Attributes:
        constraint: The object that a JSON row holds under that key, if it has one.
        labelled: All of its token ids and their loss mask, if the row has a mask or labels.
        fault: Why the row cannot be used.
        answer: The messages that follow the prompt, from a field such as `completion`.
        answered: The conversation before `answer`, if that field makes it differ from `prompt`.
        answer_fault: Why that field cannot be used. Only a caller that needs the answer raises it.
    """

    prompt: Prompt
    where: str
    constraint: Any = None
    labelled: tuple[list[int], list[bool]] | None = None
    fault: str | None = None
    record: Record | None = None
    answer: Sequence[Message] = ()
    answered: Prompt | None = None
    answer_fault: str | None = None


def read_prompts(path: str | Path, field: str | None = None, count: int | None = None) -> list[Row]:
    """Reads the first `count` rows, or all. Raises InputError at a row that cannot be used."""
    rows = []
    for row in itertools.islice(stream_prompts(path, field), count):
        if row.fault:
            raise InputError(f"{row.where}: {row.fault}")
        rows.append(row._replace(record=None))
    return rows


def stream_prompts(path: str | Path, field: str | None = None) -> Iterator[Row]:
    """Yields a file's rows. The first is read eagerly, so a wrong path or format fails here.

    Args:
        path: A file, a folder or a pattern of files, perhaps after its format, as in `csv:`; or
            `-` for standard input; or `hub:NAME[:CONFIG][@SPLIT]` for a data set.
        field: The key or column that holds the prompt, if not one of `FIELDS`.
    """
    fields = (field.strip().lower(),) if field else FIELDS
    records = read_records(str(path), fields, bool(field))
    rows = (_row(*each) for record in records for each in _items(record, fields))
    if (first := next(rows, None)) is None:
        name = "standard input" if str(path) == "-" else path
        raise InputError(f"{name} holds no prompts; add at least one")
    return itertools.chain([first], rows)


def _items(record: Record, fields: Sequence[str]) -> Iterator[tuple[Record, Sequence[str]]]:
    """Splits a record into rows. A whole file may be one row, a list of rows, or columns."""
    items: Any = None
    value = record.value
    if record.is_whole and isinstance(value, Mapping):
        named = _named(value)
        key = next((field for field in fields if named.get(field)), "")
        if key != "turns" and _is_rows(named.get(key)):
            items, fields = _by_row(named, key), (key, *FIELDS)
    elif record.is_whole and (value == [] or _is_rows(value)):
        items = value
    if items is None:
        yield record, fields
    for number, item in enumerate(items or (), 1):
        yield Record(item, f"{record.where}, item {number}"), fields


def _by_row(columns: Mapping[str, Any], key: str) -> Iterator[Any]:
    count = len(columns[key])
    lists = {name: x for name, x in columns.items() if isinstance(x, list) and len(x) == count}
    for n, item in enumerate(columns[key]):
        yield item if isinstance(item, Mapping) else {**columns, **{k: lists[k][n] for k in lists}}


def _is_rows(value: Any) -> bool:
    return isinstance(value, list) and not _is_ids(value) and not _is_chat(value)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_message, value))


def _named(record: Mapping[str, Any]) -> dict[str, Any]:
    return unique((key.strip().lower(), x) for key, x in record.items() if x is not None)


class _Fields:
    """A row's values, whatever the case of their keys. A blank one counts as absent."""

    def __init__(self, record: Record) -> None:
        self.named = _named(record.value)

    def first(self, *keys: str) -> str | None:
        return next((key for key in keys if not _is_blank(self.named.get(key))), None)

    def get(self, *keys: str) -> Any:
        key = self.first(*keys)
        if key and self.named[key] is TWICE:
            raise InputError(f"it has two fields named {key}; rename one")
        return self.named[key] if key else None

    def structure(self, key: str) -> Any:
        """A field's list or object, parsed if the table or data set stores it as text."""
        value = _literal(self.get(key))
        # Data sets also store each message as text, where the messages differ in shape.
        items = list(map(_literal, value)) if isinstance(value, list) and key != "turns" else []
        return items if items and all(isinstance(item, Mapping) for item in items) else value


def _is_blank(value: Any) -> bool:
    is_nan = isinstance(value, float) and math.isnan(value)  # It is pandas' missing value.
    return is_nan or value in (None, []) or (isinstance(value, str) and not value.strip())


def _literal(text: Any) -> Any:
    """Parses a list or dict that was saved as JSON or by pandas. Other text is returned as it is.

    That includes NumPy's `['a' 'b']`, which Python would misread as one string. NumPy's arrays of
    dicts are read, once they have their commas.
    """
    if isinstance(text, str) and text.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            listed = _STRING_OR_GAP.sub(lambda found: found[1] or ", ", text.strip())
            if repr(value := ast.literal_eval(listed)) == listed:
                return value
    return text


def _row(record: Record, keys: Sequence[str]) -> Row:
    row = Row("", record.where, record=record)
    try:
        if not isinstance(record.value, Mapping):
            return row._replace(prompt=_prompt(record.value, ""))
        fields = _Fields(record)
        key = fields.first(*keys) or next((key for key in keys if key in fields.named), None)
        if key is None:
            found = ", ".join(list(fields.named)[:20]) or "nothing"
            raise InputError(
                f"it has no {either(keys)}; name the field with --field. It has {found}"
            )
        prompt = _prompt(_value(fields, key), key)
        if isinstance(constraint := fields.structure("constraint"), Mapping):
            row = row._replace(constraint=constraint)
        if prompt and _is_ids(prompt):
            return _with_labels(row, prompt, fields)  # type: ignore[arg-type]
        if not prompt:
            return row._replace(prompt=prompt)
        row = row._replace(prompt=_with_setting(prompt, fields, key))
    except InputError as error:
        return row._replace(fault=str(error))
    try:
        asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        question, answer = _exchange(asked, fields, key)
        answered = None if question is asked else _with_setting(question, fields, key)
        return row._replace(answer=answer, answered=answered)
    except InputError as error:
        return row._replace(answer_fault=str(error))


def _exchange(asked: Any, fields: _Fields, prompt_key: str) -> tuple[list[Message], list[Message]]:
    """The question and the answer, given a field such as `completion` that may extend either."""
    key = fields.first(*(name for name in _ANSWERS if name != prompt_key))
    if not key or (is_answer(asked[-1]) and (prompt_key, key) != ("prompt", "completion")):
        return asked, []
    messages, last = _answer(fields, key), asked[-1]
    if is_answer(last) and is_answer(first := messages[0]):
        whole = {**last, **first, "content": last["content"] + first["content"]}
        return asked[:-1], [whole, *messages[1:]]

    def places(among: Sequence[Message]) -> list[int]:
        said = [(x["role"], x["content"].strip()) for x in (last, *among)]
        return [n for n in range(1, len(said)) if said[n] == said[0]]

    # Preference data repeat the question, and perhaps all before it, in each answer's field.
    end = max(places(messages)[: len(places(asked))], default=0)
    return messages[:end] if end > len(asked) else asked, messages[end:]


def _answer(fields: _Fields, key: str) -> list[Message]:
    value, listed = fields.get(key), fields.structure(key)
    listed = [listed] if is_message(listed) else listed
    if listed and _is_chat(listed) and (not isinstance(value, str) or all(map(_speaks, listed))):
        return _conversation(listed)
    _check_is_no_chat(value, key)
    if not isinstance(value, str | int | float):
        raise InputError(f"its {key} is neither a text nor messages; mend it")
    return [{"role": "assistant", "content": str(value)}]


def _speaks(item: Mapping[str, Any]) -> bool:
    """Whether it is surely a message. An answer in JSON may have a `role` or a `from` by chance."""
    has_role = str(item.get("role", item.get("from"))).lower() in ROLES
    return has_role and bool(item.keys() & {"content", "value", "tool_calls"})


def _check_is_no_chat(value: Any, key: str) -> None:
    """Refuses a text that holds messages which could not be parsed."""
    start = r"\s*\[\s*\{" if key in _CONVERSATIONS else _PYTHON_CHAT
    if isinstance(value, str) and re.match(start, value):
        raise InputError(f"its {key} cannot be read as a list of messages; write it in JSON")


def _value(fields: _Fields, key: str) -> Any:
    if (value := fields.get(key)) is None:
        return ""
    listed = fields.structure(key)
    if key in (*_NEVER_TEXT, "turns") or (listed and _is_chat(listed)):
        value = listed
    _check_is_no_chat(value, key)
    if key == "turns" and isinstance(value, str) and value.lstrip().startswith("["):
        raise InputError("its turns cannot be read as a list; write them in JSON")
    if isinstance(value, str) and key in ("instruction", "question", "prompt", "problem"):
        extras = [fields.get("input")] * (key == "instruction")
        extras += [x for x in [fields.get("context")] if isinstance(x, str) and x not in value]
        value = "\n\n".join([value, *(str(extra) for extra in extras if extra is not None)])
    return value


def _prompt(value: Any, key: str) -> Prompt:
    if isinstance(value, str) and (key not in _NEVER_TEXT or not value):
        if len(value) > MAX_PROMPT_CHARACTERS:
            raise InputError(f"it has over {MAX_PROMPT_CHARACTERS:,} characters; shorten it")
        return value
    if _is_ids(value):
        return list(value)
    if isinstance(value, list) and all(isinstance(x, str) for x in value) and key != "input_ids":
        return str(value[0])  # Later turns follow from answers that the file does not have.
    if isinstance(value, list) and all(isinstance(item, Mapping) for item in value):
        return _conversation(value)
    raise InputError("it holds no text, messages or token ids; mend or remove it")


def _conversation(items: Sequence[Any]) -> list[Message]:
    messages = conversation_of(items)
    if unknown := next((m["role"] for m in messages if m["role"] not in ROLES), None):
        raise InputError(f"it has the role {unknown!r}; use system, user, assistant or tool")
    return [{key: x for key, x in message.items() if key in KEYS} for message in messages]


def _with_setting(prompt: Prompt, fields: _Fields, key: str) -> Prompt:
    """Adds the row's system, history, tools and mask columns to its prompt."""
    system = fields.get(*(name for name in ("system", "system_prompt") if name != key))
    history = fields.structure("history")
    tools = _without_padding(fields.structure(fields.first("tools") or "functions"))
    tools = [tools] if isinstance(tools, Mapping) and "name" in function_of(tools) else tools
    messages: list[Any] = (
        [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    )
    bare = list(messages)
    if fields.first(*_MASKS):
        weights = fields.structure(str(fields.first(*_MASKS)))
        if not _is_mask(weights, len(messages)):
            raise InputError("its mask is not one for each message; give input_ids along with it")
        messages = [m | {"weight": int(w)} for m, w in zip(messages, weights, strict=True)]
    if isinstance(history, list) and _is_chat(history):
        messages[:0] = _prompt(history, "history")
    elif isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history):
        turns = zip(itertools.cycle(["user", "assistant"]), itertools.chain(*history))
        messages[:0] = conversation_of({"role": role, "content": text} for role, text in turns)
    if isinstance(system, str) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    elif isinstance(system, str) and system not in messages[0]["content"]:
        messages[0] = messages[0] | {"content": f"{system}\n\n{messages[0]['content']}"}
    if tools and isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools):
        messages[0] = messages[0] | {"tools": tools}
    return prompt if messages == bare else messages


def _without_padding(value: Any) -> Any:
    """Removes from tools the nulls that a columnar format adds to give all rows the same keys."""
    if isinstance(value, Mapping):
        kept = (key for key in value if value[key] is not None or key in ("default", "const"))
        return {key: _without_padding(value[key]) for key in kept}
    return list(map(_without_padding, value)) if isinstance(value, list) else value


def _with_labels(row: Row, ids: list[int], fields: _Fields) -> Row:
    """Reads the row's loss mask. The prompt is what precedes the last labelled span."""
    key = fields.first(*_MASKS)
    mask, labels = fields.structure(key) if key else None, fields.structure("labels")
    if mask is None and _is_ids(labels) and _IGNORED_LABEL in labels:
        key, mask = "labels", [label != _IGNORED_LABEL for label in labels]
    if mask is None:
        return row._replace(prompt=ids)
    if not _is_mask(mask, len(ids)):
        raise InputError(f"its {key} is not a 0 or 1 for each of its {len(ids)} ids; mend it")
    starts = [n for n in range(1, len(ids)) if mask[n] and not mask[n - 1]]
    return row._replace(
        prompt=ids[: max(starts, default=None)], labelled=(ids, list(map(bool, mask)))
    )


def _is_mask(value: Any, length: int) -> bool:
    return isinstance(value, list) and len(value) == length and all(x in (0, 1) for x in value)
