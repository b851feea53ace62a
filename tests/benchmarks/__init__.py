"""ackwire beside its peers: `python -m tests.benchmarks`. docs/performance.md has the method."""
