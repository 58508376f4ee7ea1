"""Retrying while Redis restarts."""
