"""Chooses which configs to try. `study.search` is the entry. It leaves GPUs and processes to an evaluator."""
