"""`make gpu`: the checks in tests/gpu and the benchmarks, on a machine with no network."""
