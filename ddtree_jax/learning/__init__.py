"""Learning while decoding: an engine trains its drafter on its own traffic."""
