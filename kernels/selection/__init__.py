"""topk, and the device code for selecting that qk_topk shares with it."""
