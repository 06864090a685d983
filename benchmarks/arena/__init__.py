"""Real tables, as they are and spoiled: `python -m benchmarks.arena FOLDER`."""
