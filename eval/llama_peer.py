"""llama.cpp as a peer: a Llama checkpoint as GGUF, behind a server on this machine's loopback.

Needs the `gguf` package.
"""

import json
import socket
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np

from ddtree_jax.files.hub import open_model
from ddtree_jax.layers.checkpoint import Checkpoint

TYPES = ("F16", "BF16", "Q8_0")
# Guesses up to 7 tokens from the last place where the latest 3 stood.
NGRAM_SPECULATION = (
    *("--spec-type", "ngram-simple"),
    *("--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "7"),
)


def write_gguf(target: str, kind: str, path: Path) -> None:
    """For a Llama with tied embeddings and SmolLM's tokenizer."""
    import gguf

    files = open_model(target)
    folder = files.folder
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    checkpoint, half = (
        Checkpoint(files),
        config["hidden_size"] // config["num_attention_heads"] // 2,
    )
    for name in sorted(checkpoint.unread):
        values = checkpoint.read(name, checkpoint.shape(name), ()).astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its RoPE turns neighbouring channels, not a head's two halves.
            values = (
                values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        renamed = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaPeer:
    """The server sleeps between requests, so it takes no time from the others."""

    def __init__(self, server: str, model: Path, threads: int, *flags: str) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self._address = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        command = [server, "--model", model, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--threads", str(threads), "--parallel", "1", "--ctx-size", "2048", *flags]
        self._process = subprocess.Popen([*command, "--log-disable"], stderr=subprocess.DEVNULL)
        while not self._is_ready():
            if self._process.poll() is not None:
                raise SystemExit(f"llama.cpp failed; run {' '.join(map(str, command))} to see why")
            time.sleep(0.05)

    def _is_ready(self) -> bool:
        try:
            self._opener.open(f"{self._address}/health").close()
        except OSError:
            return False
        return True

    def ask(self, input_ids: list[int], limit: int) -> dict[str, Any]:
        request = {"prompt": input_ids, "n_predict": limit, "temperature": 0, "top_k": 1}
        request |= {"samplers": ["top_k"], "return_tokens": True, "cache_prompt": False}
        with self._opener.open(f"{self._address}/completion", json.dumps(request).encode()) as file:
            reply = json.load(file)
        return {"token_ids": reply["tokens"], "seconds": reply["timings"]["predicted_ms"] / 1e3}

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()
