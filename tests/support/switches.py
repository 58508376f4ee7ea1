"""Torch's switches for cuBLAS. `monkeypatch` cannot undo them, because it deletes what no dict holds."""

import contextlib

import torch


@contextlib.contextmanager
def cublas_switches(**values):
    switches = torch.backends.cuda.matmul
    before = {name: getattr(switches, name) for name in values}
    try:
        for name, value in values.items():
            setattr(switches, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(switches, name, value)
