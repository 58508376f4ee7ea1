"""Measures `list` on a large database, and the CPU time of each workload in a long job.

    python scripts/bench_scale.py [--entries 100000] [--workloads 1000] [--baseline CHECKOUT] [--only PART]

Each runs in a process of its own. With --baseline, another checkout of veritune does the same work, and
the two lists must be the same. Exit status 1 if a target is missed.
"""

import argparse
import filecmp
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).resolve()
FASTER, FLAT = 10, 1.25
JOB = """
import json, sys, time, torch, veritune as vt

@vt.tunable(
    space={"way": [0]},
    shape=lambda x: {"n": len(x)},
    inputs=lambda n, dtype, device: (torch.randn(n, dtype=dtype, device=device),),
    reference=lambda x: -x,
)
def negate(x, *, config):
    return -x

def note(step):
    if step.number not in marks:
        marks[step.number] = before = time.process_time()
        sum(n * n for n in range(20_000))  # Fixed work, by which to allow for a machine whose speed drifts.
        probes.append(time.process_time() - before)
        # Time that is saved would make later races longer, and waiting for a race takes CPU time too.
        time.sleep(max(0, began + (step.number - 1) * EACH_S - time.monotonic()))

if __name__ == "__main__":
    marks, probes, began, EACH_S = {}, [], time.monotonic(), 0.25
    workloads = [{"n": n} for n in range(1, int(sys.argv[1]) + 1)]
    # The limit shortens each race of the finalists, which a child would run for 1.5 s.
    options = {"device": "cpu", "db": sys.argv[2], "seconds": len(workloads) * EACH_S, "timeout": 3600}
    assert all(result.winner for result in vt.tune(negate, workloads, progress=note, **options))
    print(json.dumps([list(marks.values()), probes]))
"""


def environment(checkout):
    return os.environ | {"PYTHONPATH": str(checkout / "src")}


def run_list(checkout, database, flags, file):
    """The CPU seconds, the peak MB, and the CPU seconds before the first line."""
    command = [sys.executable, "-m", "veritune", "list", "--db", database, *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=environment(checkout), **pipes)
    with file.open("wb") as copy:
        copy.write(process.stdout.readline())
        first_s = sum(psutil.Process(process.pid).cpu_times()[:2])
        shutil.copyfileobj(process.stdout, copy)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, first_s


def measure_list(checkouts, folder, count):
    # In a child: one that is forked later would count this process's memory as its own.
    database, sharing = str(folder / "entries.db"), str(HERE.with_name("bench_sharing.py"))
    fill = f"import runpy; runpy.run_path({sharing!r})['fill']({database!r}, {count})"
    subprocess.run([sys.executable, "-c", fill], check=True)
    is_met = True
    for flags in ([], ["--json"]):
        costs = {name: run_list(path, database, flags, folder / name) for name, path in checkouts.items()}
        for name, (cpu_s, peak_mb, first_s) in costs.items():
            text = f"{cpu_s:.1f} s of CPU, {peak_mb:.0f} MB, the first line after {first_s:.1f} s of CPU"
            print(f"{' '.join(['list', *flags])}, {count:,} entries, {name}: {text}", flush=True)
        if "baseline" in costs:
            gain = costs["baseline"][0] / costs["this"][0]
            print(f"  {gain:.1f} times faster, with {compare(folder / 'baseline', folder / 'this', flags)}")
            is_met &= bool(flags) or gain >= FASTER
    return is_met


def compare(old, new, flags):
    """Raises if the lists differ, apart from fields that the baseline lacks, and padding."""
    if filecmp.cmp(old, new, shallow=False):
        return "the same bytes"
    with old.open() as before, new.open() as after:
        if flags:
            pairs = zip(json.load(before), json.load(after), strict=True)
            assert all(one.items() <= other.items() for one, other in pairs)
            return "the same values in all of the baseline's fields"
        assert all(one.split() == other.split() for one, other in zip(before, after, strict=True))
    return "the same cells"


def measure_job(checkouts, folder, count):
    (script := folder / "job.py").write_text(JOB)
    growth = {}
    for name, path in checkouts.items():
        command = [sys.executable, script, str(count), folder / f"{name}.db"]
        marks, probes = json.loads(subprocess.check_output(command, env=environment(path)))
        each = [later - earlier for earlier, later in itertools.pairwise(marks)]
        # The first ten workloads have fewer priors than all the others.
        tenths = slice(10, 10 + count // 10), slice(-count // 10, None)
        first, last = (statistics.median(each[tenth]) / statistics.median(probes[tenth]) for tenth in tenths)
        growth[name] = last / first
        text = f"each took the CPU time of {first:.0f} probes in the first tenth, and {last:.0f} in the last"
        print(f"a job of {count:,} workloads, {name}: {text}: {growth[name]:.2f}x", flush=True)
    return growth["this"] <= FLAT


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--entries", type=int, default=100_000)
    parser.add_argument("--workloads", type=int, default=1000)
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    parser.add_argument("--only", choices=["list", "job"])
    given, began, is_met = parser.parse_args(), time.monotonic(), True
    checkouts = {"this": HERE.parent.parent} | ({"baseline": given.baseline} if given.baseline else {})
    with tempfile.TemporaryDirectory() as folder:
        if given.only != "job":
            is_met &= measure_list(checkouts, Path(folder), given.entries)
        if given.only != "list":
            is_met &= measure_job(checkouts, Path(folder), given.workloads)
    print(f"This took {time.monotonic() - began:.0f} s.")
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
