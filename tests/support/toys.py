"""Small PyTorch kernels whose speed a test can set."""

import time

import torch

import veritune as vt

SHAPE = {"rows": 16, "cols": 64}


def matrix(rows, cols, dtype, device):
    return (torch.randn(rows, cols, dtype=dtype, device=device),)


def rows_and_cols(x):
    return {"rows": x.shape[0], "cols": x.shape[1]}


def row_sum(x):
    return x.sum(-1)


def contest(fast, reference=row_sum, slow=None, **declared):
    """A kernel of two configs: "fast", the function under test, and "slow", which is the reference."""
    slow = slow or reference

    def kernel(x, *, config):
        if config["way"] == "slow":
            time.sleep(0.002)
            return slow(x)
        return fast(x)

    usual = {"space": {"way": ["slow", "fast"]}, "shape": rows_and_cols, "inputs": matrix, "buckets": "pow2"}
    return vt.tunable(**usual | {"reference": reference} | declared)(kernel)


def tune(kernel, workload=SHAPE, **options):
    [result] = vt.tune(kernel, [workload], **{"device": "cpu"} | options)
    return result


def trial_of(result, way):
    [trial] = [trial for trial in result.trials if trial.config["way"] == way]
    return trial


def note(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")
