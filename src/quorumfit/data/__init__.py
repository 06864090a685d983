"""Turns what users bring into encoded shards."""
