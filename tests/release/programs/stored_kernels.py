"""The kernels that the pinned databases have records and jobs for. Add kernels, and never edit one.

As a program, it makes real calls, and prints what each was served.
"""

import json
import os
import pathlib
import time

import torch

import veritune as vt

RAN = []


def vector(n, dtype, device):
    return (torch.randn(n, dtype=dtype, device=device),)


def negate(x, *, config):
    """Each way but "slow" and "fast" ends its trial with another status."""
    way = config["way"]
    RAN.append(way)
    time.sleep({"slow": 0.001, "hangs": 3600}.get(way, 0))
    if way == "crashes":
        os.abort()
    if way == "raises":
        raise ValueError("it cannot")
    if way == "declines":
        raise vt.NotApplicable("it will not")
    while way == "fast" and (folder := os.environ.get("HOLD_IN")):
        pathlib.Path(folder, f"holding-{len(x)}").touch()
        time.sleep(0.05)
    return x if way == "wrong" or way == os.environ.get("BROKEN_WAY") else -x


def declare(name, ways=("slow", "fast"), **more):
    usual = {"shape": lambda x: {"n": len(x)}, "inputs": vector, "reference": torch.neg, "buckets": "pow2"}
    return vt.tunable(name=name, space={"way": list(ways)}, **usual | more)(negate)


eventful = declare("eventful", ["slow", "fast", "wrong", "raises", "crashes", "hangs", "declines"])
retuned, revoked, queued = declare("retuned"), declare("revoked"), declare("queued")
voted = declare("voted", reference=None, buckets="min2", fallback="nearest")
hopeless = declare("hopeless", ["wrong"])
# These two were tuned as version 1. Only the first has been verified since.
renewed = declare("renewed", version=os.environ.get("KERNEL_VERSION", "2"))
stale = declare("stale", version=os.environ.get("KERNEL_VERSION", "2"))

if __name__ == "__main__":
    served = {}
    for kernel in (eventful, retuned, revoked, voted, renewed, stale):
        for n in (1, 12, 100):
            lookup = kernel.lookup(x := torch.ones(n))
            kernel(x)
            entry = lookup.entry and lookup.entry.id
            served[f"{kernel.name} n={n}"] = {"source": lookup.source, "entry": entry, "ran": RAN[-1]}
    print(json.dumps(served))
