"""Benchmarks against the peers. Nothing here is installed with the package."""
