"""topk, which topk.py declares. qk_topk uses its kernels and device code too."""
