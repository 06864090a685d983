"""The claims of Distributed Robust Learning, rerun: `python -m benchmarks.paper`."""
