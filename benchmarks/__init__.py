"""Speed, as ratios measured in one run. `python -m benchmarks` runs everything; each module also runs alone."""
