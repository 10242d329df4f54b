"""The pure round, its state, sampling, and the compiled loops."""
