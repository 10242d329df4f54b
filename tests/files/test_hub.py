"""Loading by name, from a stand-in hub on loopback that cannot list a repository."""

import hashlib
import http.server
import shutil
import threading
import types

import huggingface_hub
import pytest

import ddtree_jax as dd
from tests import cases

NAME, SHARD = "someone/model", "model-00002-of-00002.safetensors"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server.hub
        repository, _, rest = self.path.strip("/").partition("/resolve/")
        name = rest.partition("/")[2]
        hub.asked.append(name or self.path)
        status, code = hub.refusals.get(name) or hub.refusals.get("*") or (200, None)
        if repository != NAME:
            status, code = (500, None) if not name else (401, "RepoNotFound")
        elif status == 200 and name not in hub.files:
            status, code = 404, hub.absent
        content = hub.files[name] if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        if code:
            self.send_header("X-Error-Code", code)
        if status == 200 or code == "EntryNotFound":
            self.send_header("X-Repo-Commit", hub.commit)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = cases.FIXTURES / "llama3-rope-two-stops/target"
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub = types.SimpleNamespace(
        files=files, refusals={}, asked=[], commit="a" * 40, absent="EntryNotFound"
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.hub, address = hub, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's attempts
        yield hub
        server.shutdown()


def loads_whole():
    target, local = dd.load_target(NAME), cases.pair("llama3-rope-two-stops")[0]
    return (target.identity(), target.stop_ids) == (local.identity(), local.stop_ids)


@pytest.mark.parametrize("absent", ["EntryNotFound", None], ids=["hub", "mirror"])
def test_files_are_fetched_by_name_and_a_whole_copy_serves_when_the_hub_fails(hub, absent):
    hub.absent = absent
    assert loads_whole()
    assert not [asked for asked in hub.asked if asked.startswith("/api/models")]
    for hub.refusals in ({}, {"*": (503, None)}):
        hub.asked.clear()
        assert loads_whole()
        assert hub.asked == ["config.json"]


@pytest.mark.parametrize("name", [SHARD, "generation_config.json"])
def test_a_part_is_never_taken_for_the_whole(hub, name):
    for hub.refusals in ({name: (503, None)}, {"*": (503, None)}):
        with pytest.raises(dd.InputError, match=rf"{name}.*the connection"):
            dd.load_target(NAME)
    hub.refusals = {}
    assert loads_whole()


def test_a_whole_copy_serves_when_the_hub_fails_only_after_its_first_answer(hub, tmp_path):
    dd.load_target(NAME)
    shutil.rmtree(*tmp_path.glob("*/.no_exist"))  # as another program leaves the cache
    hub.refusals = {"hf_quant_config.json": (503, None)}
    assert loads_whole()


def test_a_new_revision_is_taken_whole(hub):
    assert len(dd.load_target(NAME).stop_ids) == 2
    hub.commit, hub.files["generation_config.json"] = "b" * 40, b'{"eos_token_id": 7}'
    assert dd.load_target(NAME).stop_ids == (7,)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, "GatedRepo"), "is gated"),
        ((401, "RepoNotFound"), "neither a folder nor a model"),
        ((503, None), "the connection"),
    ],
)
def test_what_the_hub_refuses(hub, refusal, message):
    hub.refusals = {"*": refusal}
    with pytest.raises(dd.InputError, match=message):
        dd.load_target(NAME)


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = hub.files["config.json"].replace(b'"llama"', b'"gemma2"')
    with pytest.raises(dd.InputError, match="gemma2"):
        dd.load_target(NAME)
    assert "config.json" in hub.asked
    assert not any("safetensors" in name for name in hub.asked)
