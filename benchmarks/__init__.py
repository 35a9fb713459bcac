"""The benchmarks that generate the tables in docs/benchmarks/. Run `python -m benchmarks --help`."""
