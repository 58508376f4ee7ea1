"""Whole jobs: tuning workloads to stored entries, and checking configs without timing."""
