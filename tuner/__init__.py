"""Declaring, tuning and serving kernels.

Each folder imports only those before it: declare, platform, lookup, checking, timing, search, workers,
jobs, cli. A serving process imports no further than lookup.
"""
