"""Attention of a block of queries over a context and over the block itself."""
