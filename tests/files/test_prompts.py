import gzip
import io
import json

import pytest

from ddtree_jax import InputError
from ddtree_jax.files import prompts
from ddtree_jax.files.prompts import read_prompts

WANTED = ["Café, or tea?", "2; 3\u2028 4"]
LINES = "".join(json.dumps({"id": 1, "Question": p}, ensure_ascii=False) + "\n" for p in WANTED)
TABLE = f'id,prompt\n1,"{WANTED[0]}"\n\n,\n2,{WANTED[1]}\n'


def read(tmp_path, name, content, field=None):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.prompt for row in read_prompts(tmp_path / name, field)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl", "\ufeff\n" + LINES.replace("\n", "\r\n")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("no-suffix", LINES),
        ("a.json", json.dumps(WANTED, indent=1)),
        ("a.json", json.dumps([{"turns": [p, "and then?"]} for p in WANTED])),
        ("a.txt", "\n\n".join(WANTED)),
        ("a.csv", TABLE),
        ("a.csv", "My prompts\n\n" + TABLE),
        ("a.csv", f'ID;Prompt\r\n1;{WANTED[0]}\r\n2;"{WANTED[1]}"'),
        ("no-suffix", TABLE),
        ("a.tsv", "text\n" + "\n".join(WANTED)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_every_form_gives_the_same_prompts(name, content, tmp_path):
    assert read(tmp_path, name, content) == WANTED


def test_ids_messages_and_a_named_field(tmp_path):
    rows = [
        {"input_ids": [1, 2], "text": "ignored"},
        {"conversations": [{"from": "human", "value": "hi"}]},
        {"instruction": "Sum.", "input": "1 2"},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "in parts"}]}]},
    ]
    assert read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))) == [
        [1, 2],
        [{"role": "user", "content": "hi"}],
        "Sum.\n\n1 2",
        [{"role": "user", "content": "in parts"}],
    ]
    assert read(tmp_path, "a.jsonl", '{"prompt": "no", "Mine": "yes"}', "mine") == ["yes"]


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LINES.encode())))
    assert [row.prompt for row in read_prompts("-")] == WANTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "\n{oops", "line 4 is not valid JSON"),
        ("a.jsonl", '{"query": "x"}', "line 1 has no input_ids"),
        ("a.jsonl", '{"input_ids": "1 2"}', "holds no text"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "without a role or text"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.jsonl", "\n", "holds no prompts"),
        ("a.txt", b"ok\ncaf\xe9", "line 2, is not UTF-8"),
        ("a.gz", gzip.compress(b"prompt")[:-5], "damaged gzip"),
        ("a.csv", "a,b\n1,2", "no column named"),
        ("a.csv", "prompt\none, two", "line 2 has more cells"),
        ("a.csv", 'prompt\n"open', "not valid CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_file_is_named_with_its_line(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_long_cell_is_read_and_the_limits_are_refused(tmp_path, monkeypatch):
    assert read(tmp_path, "a.csv", "prompt\n" + "x" * 200_000) == ["x" * 200_000]
    with pytest.raises(InputError, match="line 1 has over 8,000,000 characters"):
        read(tmp_path, "a.txt", "x" * 8_000_001)
    monkeypatch.setattr(prompts, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(prompts, "_CHUNK_BYTES", 100)
    with pytest.raises(InputError, match="is larger than"):
        read(tmp_path, "a.gz", gzip.compress(b"x\n" * 1000))


def test_a_data_set_is_read_through_the_datasets_package(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/test.jsonl").write_text(LINES)
    assert [row.prompt for row in read_prompts(f"hub:{tmp_path}/set@test")] == WANTED
    with pytest.raises(InputError, match="check its name and split"):
        read_prompts(f"hub:{tmp_path}/set")
