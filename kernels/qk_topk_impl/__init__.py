"""qk_topk, which qk_topk.py declares."""
