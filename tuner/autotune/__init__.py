"""Kernels written for `triton.autotune`. Of this folder, only job.py imports what tunes."""
