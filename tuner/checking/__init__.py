"""Decides whether a run of a config was right. `case.Case` is the entry, and docs/checks.md has the rules."""
