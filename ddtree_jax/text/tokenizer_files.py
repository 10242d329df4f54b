"""Loads a checkpoint's tokenizer.

`tokenizer.json` alone decides how a text is split. transformers' classes would put their own
pre-tokenizer in its place, so they only read the settings that lie in the other files. What they
find is kept in the cache folder, since importing them takes seconds.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import tokenizers

from ddtree_jax.errors import InputError
from ddtree_jax.files.hub import CONFIG_FILE, ModelFiles
from ddtree_jax.files.storage import read_json, remembered
from ddtree_jax.layers.config import quiet_transformers, reading, version_of
from ddtree_jax.text.tokenizer import Tokenizer

_OTHER_FILES = (
    *("chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt"),
)
_SETTINGS_FORMAT = 3
"""Increase this whenever `_settings` changes, to invalidate its cached results."""


def load_tokenizer(files: ModelFiles) -> Tokenizer | None:
    """None if the checkpoint has no tokenizer."""
    if not (main := files.fetch("tokenizer.json")):
        if code := _remote_code(files):
            raise InputError(
                f"the tokenizer needs remote code ({code}), which is never run; put a "
                "tokenizer.json in a local copy of the model, as docs/models.md shows"
            )
        if not (main := files.fetch("tokenizer.model", "vocab.json")):
            return None
    paths = main + files.fetch("tokenizer_config.json", usual=True)
    paths += files.fetch(CONFIG_FILE, *_OTHER_FILES)
    paths += sorted(files.folder.glob("additional_chat_templates/*"))
    with reading(f"the tokenizer in {files.folder}"):
        contents = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
        versions = [_SETTINGS_FORMAT, version_of("transformers"), version_of("tokenizers")]
        settings = remembered("tokenizers", [versions, contents], lambda: _settings(files))
        native = tokenizers.Tokenizer.from_str(
            settings["converted"] or main[0].read_text(encoding="utf-8")
        )
    # Whoever saved the file may have left these on, and neither is about how a text is split.
    native.no_truncation()
    native.no_padding()
    known = {token.content for token in native.get_added_tokens_decoder().values()}
    added = settings["added_tokens"]
    native.add_tokens([tokenizers.AddedToken(**x) for x in added if x["content"] not in known])
    return Tokenizer(native, settings["chat_template"], settings["special_tokens"])


def _settings(files: ModelFiles) -> dict[str, Any]:
    with quiet_transformers():
        from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedTokenizerFast

        # `AutoTokenizer` reads the model's config too, and fails on Kimi K2's.
        family = next((read_json(x).get("model_type") for x in files.fetch(CONFIG_FILE)), None)
        is_foreign = _remote_code(files) or (family and family not in CONFIG_MAPPING)
        kind: Any = PreTrainedTokenizerFast if is_foreign else AutoTokenizer
        loaded = kind.from_pretrained(files.folder, trust_remote_code=False)
    return {
        "chat_template": loaded.chat_template,
        "special_tokens": loaded.special_tokens_map,
        # Some checkpoints list tokens in `tokenizer_config.json` that `tokenizer.json` lacks.
        "added_tokens": [x.__getstate__() for _, x in sorted(loaded.added_tokens_decoder.items())],
        "converted": None if files.fetch("tokenizer.json") else loaded.backend_tokenizer.to_str(),
    }


def _remote_code(files: ModelFiles) -> str | None:
    """The tokenizer's class, if it comes with the model and transformers has none of that name."""
    found = files.fetch("tokenizer_config.json")
    settings = read_json(*found) if found else {}
    classes = settings.get("auto_map")
    classes = classes.get("AutoTokenizer") if isinstance(classes, Mapping) else classes
    if not classes:
        return None
    with quiet_transformers():
        import transformers
    if hasattr(transformers, str(settings.get("tokenizer_class"))):
        return None
    return classes if isinstance(classes, str) else " or ".join(filter(None, classes))
