"""Kansmith beside its peers. `python -m benchmarks` runs every suite."""
