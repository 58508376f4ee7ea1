"""`veritune run`."""

import os
import signal
import subprocess
import sys

import pytest
from facts import scope
from programs import veritune, wait_for, write

from veritune.storage.records import Miss

LIBRARY = """
    import torch, triton, triton.language as tl
    from triton.runtime import Autotuner

    class Wrapped(Autotuner):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs)

    class Own(Autotuner):
        def run(self, *args, **kwargs):
            self.nargs = {}
            return self.fn.run(*args, **kwargs, **self.prune_configs(kwargs)[1].all_kwargs())

    @triton.jit
    def summed(x, sums, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + at, at < n - (BLOCK == 64), 0.0)))

    @triton.jit
    def own(x, BLOCK: tl.constexpr):
        tl.store(x, 1.0)

    @triton.jit
    def idle(x, BLOCK: tl.constexpr):
        pass

    configs = [triton.Config({"BLOCK": block}) for block in (64, 32, 16)]
    summed = Wrapped(summed, summed.arg_names, configs, ["n"], ["sums"], None)
    own = Own(own, own.arg_names, configs, [], None, None)
    idle = triton.autotune(configs, [], do_bench=lambda run, quantiles: [print("timed") or 1.0])(idle)
"""
PROGRAM = """
    import sys, torch, triton, library

    x, sums = (torch.full((n,), v, device=sys.argv[1]) for n, v in [(40, 1.0), (3, 0.0)])
    library.summed[lambda meta: (triton.cdiv(40, meta["BLOCK"]),)](x, sums, 40)
    library.own[(1,)](x)
    for _ in range(4):
        library.idle[(1,)](x)
    print(int(sums.sum()), "optuna" in sys.modules, "veritune.tuner.jobs" in sys.modules)
"""


@pytest.mark.triton
def test_a_librarys_kernels_are_tuned_in_a_child_process_and_then_served(tmp_path, device):
    write(tmp_path / "sub" / "library.py", LIBRARY)
    write(tmp_path / "sub" / "program.py", PROGRAM)
    command = ["--db", "here.db", "--", "sh", "-c", f"cd sub && {sys.executable} program.py {device}"]
    tuned = veritune("run", "--tune", *command, cwd=tmp_path)
    assert (tuned.returncode, tuned.stdout) == (0, 3 * "timed\n" + "40 True True\n"), tuned.stderr
    for line in [
        "3 autotuned kernels",
        "tuned summed: n=40: BLOCK=",
        "rejected summed: BLOCK=64 num_warps=4 num_ctas=1 num_stages=3 (wrong): the partial sums in",
        "left to Triton own: its class, Own, has a run of its own",
        "left to Triton idle: it writes to none of its arguments",
    ]:
        assert line in tuned.stderr
    assert (tmp_path / "here.db").exists()
    served = veritune("run", *command, cwd=tmp_path)
    assert (served.returncode, served.stdout) == (0, "40 False False\n"), served.stderr
    assert "0 tuned, 1 served, 1 without an entry" in served.stderr
    assert "no entry for idle" in served.stderr


def test_the_command_keeps_its_words_its_input_its_status_and_its_sitecustomize(tmp_path):
    write(tmp_path / "sitecustomize.py", "mine = 'kept'")
    code = "import sitecustomize, sys; print(sitecustomize.mine, input(), *sys.argv[1:]); sys.exit(7)"
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    done = veritune("run", sys.executable, "-c", code, "--tune", "--", input="in", env={"PYTHONPATH": path})
    assert (done.returncode, done.stdout) == (7, "kept in --tune --\n")
    assert done.stderr == "veritune: no triton.autotune kernel was launched.\n"


@pytest.mark.parametrize(("script", "status"), [("", -signal.SIGTERM), ("trap 'exit 5' TERM;", 5)])
def test_a_signal_reaches_the_command_and_its_end_is_passed_on(tmp_path, script, status):
    script += "touch ready; while :; do sleep 0.05; done"
    command = [sys.executable, "-m", "veritune", "run", "--", "sh", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as running:
        try:
            wait_for((tmp_path / "ready").exists)
            running.terminate()
            assert running.wait(60) == status
        finally:
            running.kill()
        assert b"no triton.autotune kernel" in running.stderr.read()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "no-such-program"], '"no-such-program" cannot be run'),
        (["--trials", "3", "true"], "Add --tune"),
    ],
)
def test_bad_input_is_named(words, message):
    done = veritune("run", *words)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_relative_url_names_one_file_wherever_the_command_goes(tmp_path):
    done = veritune("run", "--db", "sqlite:///here.db", "--", "printenv", "VERITUNE_DB", cwd=tmp_path)
    assert done.stdout == f"{tmp_path / 'here.db'}\n"


def test_a_declared_kernel_that_missed_is_named_with_the_command_that_tunes_it(db):
    db.add(
        [Miss(scope=scope(), shape={"n": 1}, address="my.ops:k", counter="0" * 32, count=1, created="2999")]
    )
    done = veritune("run", "--tune", "--", "true")
    assert "as declared with vt.tunable: k. Run `veritune tune --misses`." in done.stderr
