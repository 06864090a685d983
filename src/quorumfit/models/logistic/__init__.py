"""Logistic regression in which some labels are wrong, and some shards poisoned."""
