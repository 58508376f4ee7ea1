"""`submit_jobs.py STATUS...` submits the work of the pinned jobs with those statuses, and prints the jobs."""

import json
import sys

import torch
from stored_kernels import hopeless, queued

import veritune as vt


def real(n):
    return (torch.zeros(2 * n, dtype=torch.float64)[::2],)


def submit(status):
    match status:
        case "done":
            return vt.submit(queued, [{"n": 1}, real(2)])
        case "failed":
            return vt.submit(hopeless, [{"n": 1}, real(2)])
        case "cancelled":
            return vt.submit(queued, [{"n": 8}, real(8)])
        case "running":
            return vt.submit(queued, [{"n": 16}, real(32)], timeout=600)
        case "queued":
            options = {"trials": 2, "seconds": 600, "timeout": 60, "seed": 7, "cache": "warm", "retune": True}
            return [
                *vt.submit(queued, [{"n": 128}, real(128)]),
                *vt.submit(queued, [{"n": 256}], dtype="bf16", device="cpu", **options),
                *vt.submit(queued, [{"n": 256}], device="H200", exhaustive=True),
            ]


print(json.dumps([job.to_json() for status in sys.argv[1:] for job in submit(status)]))
