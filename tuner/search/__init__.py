"""Which config to try next. Knows nothing of GPUs or processes: it asks an evaluator."""
