"""Robust linear regression: S-estimates on the shards, then a pooled biweight M-estimate."""
