"""Sites within a shard: their own levels, their sums, and the verdict on each."""
