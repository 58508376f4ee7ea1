"""Tune a GPU kernel once, prove the winner right, and use it on every machine of that kind."""

__version__ = "0.1.0"
