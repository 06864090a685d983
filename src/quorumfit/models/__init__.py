"""The mathematics of each model. Nothing here knows where a shard runs."""
