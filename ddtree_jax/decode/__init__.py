"""Decoding: the round, the compiled loop, and the engine that keeps a batch full."""
