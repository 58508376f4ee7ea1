"""Jobs: `tune`, `check`, `verify` and `warmup`. `api` is the way in, and `results` is what comes out.

To follow a job to its entry, read `tune.py` from the top. It has `building` make each `workload`, runs a
`search` on it, and has `finals` pick the fastest config that `qualify` passes.
"""
