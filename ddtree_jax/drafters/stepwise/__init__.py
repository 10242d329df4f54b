"""Drafters that take a step for each depth: lookup, a language model, EAGLE-3 and MTP."""
