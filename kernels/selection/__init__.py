"""Kernels that select the largest values, and the device code that they share."""
