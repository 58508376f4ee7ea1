"""Declaring, tuning and serving kernels. docs/code.md has the design, and the order of the layers."""
