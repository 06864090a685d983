"""The driver, and the bookkeeping of which shards answered."""
