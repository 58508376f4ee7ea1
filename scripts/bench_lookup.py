"""What a lookup adds to a call: a kernel that does nothing, called directly and through veritune."""

import argparse
import itertools
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import torch

import veritune as vt
from veritune.storage.records import Entry, Origin

CONFIG = {"BLOCK": 64}


def declared(function, **more):
    shape = lambda x: {"rows": x.shape[0], "cols": x.shape[1]}  # noqa: E731
    return vt.tunable(space={"BLOCK": [32, 64]}, shape=shape, buckets="pow2", **more)(function)


def one(x, *, config):
    pass


def two(x, y, *, config):
    pass


def six(x, y, out, bias=None, scale=1.0, causal=False, *, config):
    pass


class Options:
    def __init__(self):
        self.window, self.causal = 8, True


SETTINGS = Options()


def relu(x):
    return x.clamp(min=0)


def writing(x, y, out, *, config):
    pass


def with_settings(x, y, *, config):
    return SETTINGS.window


def with_objects(x, options, activation, *, config):
    return options.window, options.causal


def store_winner(database, kernel, *args):
    question = kernel.query(vt.Call(*args))
    bucket, shape = kernel.declaration.buckets.of(question.shape), dict(question.shape)
    origin = Origin(tool="bench_lookup", host="")
    fields = {"config": CONFIG, "time_us": 1, "evidence": "reference", "origin": origin}
    database.add([Entry(scope=question.scope, bucket=bucket, shape=shape, **fields)])


def microseconds(statements, names, rounds, calls=500):
    """Each statement's least time over rounds that take them in turns, so that other work does not count."""
    timers = [timeit.Timer(statement, globals=names) for statement in statements]
    times = [[timer.timeit(calls) / calls * 1e6 for timer in timers] for _ in range(rounds)]
    return [min(each) for each in zip(*times, strict=True)]


def measure(device, database, rounds):
    x, miss = torch.ones(4, 4, device=device), torch.ones(2, 4, device=device)
    two_kernel, six_kernel = declared(two), declared(six)
    store_winner(database, two_kernel, x, x)
    store_winner(database, six_kernel, x, x, x)
    out, options = torch.empty_like(x), Options()
    writing_kernel = declared(writing, outputs="out")
    settings_kernel, objects_kernel = declared(with_settings), declared(with_objects)
    store_winner(database, writing_kernel, x, x, out)
    store_winner(database, settings_kernel, x, x)
    store_winner(database, objects_kernel, x, options, relu)
    vt.refresh()
    began = time.perf_counter()
    two_kernel(x, x)
    print(f"{device}: the first call took {(time.perf_counter() - began) * 1e3:.1f} ms")
    assert [two_kernel.lookup(each, x).source for each in (x, miss)] == ["exact", "default"]

    cases = {
        "two tensors, hit": ("two(x, x, config=CONFIG)", "two_kernel(x, x)"),
        "two tensors, miss": ("two(miss, x, config=CONFIG)", "two_kernel(miss, x)"),
        "three tensors, a changing float": (
            "six(x, x, x, scale=next(scales), config=CONFIG)",
            "six_kernel(x, x, x, scale=next(scales))",
        ),
        "three tensors, one an output": ("writing(x, x, out, config=CONFIG)", "writing_kernel(x, x, out)"),
        "two tensors, a setting": ("with_settings(x, x, config=CONFIG)", "settings_kernel(x, x)"),
        "a tensor, an object, a function": (
            "with_objects(x, options, relu, config=CONFIG)",
            "objects_kernel(x, options, relu)",
        ),
    }
    names = globals() | locals() | {"scales": itertools.count(0.5)}
    add, *times = microseconds(["torch.add(x, x)", *itertools.chain(*cases.values())], names, rounds)
    print(f"  {'torch.add':34}{add:7.2f} us")
    for case, direct, served in zip(cases, times[::2], times[1::2], strict=True):
        print(f"  {case:34}{served - direct:+7.2f} us, {(served - direct) / add:.2f} of torch.add")

    long = torch.ones(4096, 4, device=device)
    other, ones = torch.ones_like(long), declared(one)
    picky = declared(one, name="picky", where=lambda config, shape: shape["rows"] > 0, default=CONFIG)
    store_winner(database, ones, long[:1])  # This is filed by its exact size, as a decoding step's is.
    sized = {
        "one tensor": (ones, lambda rows: (long[:rows],)),
        "two tensors": (two_kernel, lambda rows: (long[:rows], x)),
        "`where`": (picky, lambda rows: (long[:rows],)),
        "a padded view": (two_kernel, lambda rows: (long[:rows, :2], x)),
        "an output": (writing_kernel, lambda rows: (long[:rows], x, other[:rows])),
    }
    print("  a new size in a known bucket")
    for case, (kernel, arguments) in sized.items():
        store_winner(database, kernel, *arguments(1024))
        for outcome, top in (("hit", 1024), ("miss", 2048)):
            calls = [arguments(rows) for rows in range(top, top - 500, -1)]
            us = min(new_size_microseconds(kernel, calls) for _ in range(max(rounds // 20, 1)))
            print(f"    {f'{case}, {outcome}':32}{us:+7.2f} us, {us / add:.2f} of torch.add")


def new_size_microseconds(kernel, calls):
    """The mean CPU time of all but the first two calls, which read the database."""
    vt.refresh()
    for args in calls[:2]:
        kernel(*args)
    began = time.thread_time()
    for args in calls[2:]:
        kernel(*args)
    return (time.thread_time() - began) / len(calls[2:]) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore", vt.MissWarning)
    with tempfile.TemporaryDirectory() as folder:
        vt.use(database := vt.Database(Path(folder) / "bench.db"))
        for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
            measure(device, database, rounds)


if __name__ == "__main__":
    main()
