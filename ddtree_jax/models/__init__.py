"""Targets and drafters: their layers, caches and checkpoints."""
