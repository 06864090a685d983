"""Every estimator and operation, through every interface: `python -m benchmarks.wide`."""
