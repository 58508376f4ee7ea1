"""Kernels and a timer that the benchmarks measure against. None of it is part of the package."""
