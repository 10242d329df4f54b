"""Prompt files, atomic writes and format versions."""

from ddtree_jax.files.storage import cache_folder, write_atomically

__all__ = ["cache_folder", "write_atomically"]
