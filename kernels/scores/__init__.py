"""qk_topk: the best dot products of queries with keys."""
