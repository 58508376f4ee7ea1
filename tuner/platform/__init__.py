"""Devices, fingerprints of code, and every use of Triton's private interface."""
