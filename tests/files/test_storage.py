import errno
import os

import pytest

from ddtree_jax import InputError
from ddtree_jax.files.storage import claim_folder, replacing_folder, write_atomically


def test_a_full_disk_keeps_the_old_file_and_folder(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(path := tmp_path / "folder/file", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")
    with pytest.raises(OSError, match="No space"), replacing_folder(path.parent) as scratch:
        write_atomically(scratch / "file", "new")
    assert (sorted(tmp_path.rglob("*")), path.read_text()) == ([path.parent, path], "old")


def test_a_folder_of_a_newer_format_or_of_other_files_is_refused(tmp_path):
    claim_folder(tmp_path, "run", 2, {})
    with pytest.raises(InputError, match="format 2"):
        claim_folder(tmp_path, "run", 1, {})
    with pytest.raises(InputError, match="not empty and is not a corpus"):
        claim_folder(tmp_path, "corpus", 1, {})
