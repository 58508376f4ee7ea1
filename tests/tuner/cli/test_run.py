"""`veritune run`."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from facts import scope
from programs import ROOT, veritune, wait_for, write

from veritune.storage.records import Miss
from veritune.tuner.autotune.event_log import Event
from veritune.tuner.cli.run_results import KeyResult
from veritune.tuner.cli.run_summary import print_summary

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
def test_with_no_gpu_the_summary_names_the_interpreter(tmp_path):
    hidden = {"TRITON_INTERPRET": None, "CUDA_VISIBLE_DEVICES": ""}
    program = ROOT / "examples/autotuned_program.py"
    done = veritune("run", "--tune", "--", sys.executable, program, env=hidden, cwd=tmp_path)
    assert done.returncode == 1
    assert re.search(r"left to Triton sum_rows: .* Set TRITON_INTERPRET=1", done.stderr), done.stderr


@pytest.mark.triton
def test_a_librarys_kernels_are_tuned_in_a_child_process_and_then_served(tmp_path, device):
    write(tmp_path / "sub" / "library.py", LIBRARY)
    write(tmp_path / "sub" / "program.py", PROGRAM)
    command = ["--db", "here.db", "--", "sh", "-c", f"cd sub && {sys.executable} program.py {device}"]
    tuned = veritune("run", "--tune", "--results", "r.json", *command, cwd=tmp_path)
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
    assert re.search(r"(?m)^summed +[\d.]+% +1 +BLOCK=(16|32) .* 1 wrong +[\d.]+ s$", tuned.stderr)
    summed, own, idle = json.loads((tmp_path / "r.json").read_text())
    assert (summed["kernel"], summed["shape"], summed["status"]) == ("summed", {"n": 40}, "tuned")
    assert summed["winner"] == summed["config"]
    assert [(each["config"]["BLOCK"], each["status"]) for each in summed["rejected"]] == [(64, "wrong")]
    assert (own["status"], idle["status"], idle["winner"], idle["launches"]) == ("left", "left", None, 4)
    served = veritune("run", *command, cwd=tmp_path)
    assert (served.returncode, served.stdout) == (0, "40 False False\n"), served.stderr
    assert "0 tuned, 1 served, 1 without an entry" in served.stderr
    assert "no entry for idle" in served.stderr


KERNEL = """
    @triton.autotune(configs({faults}), [], do_bench=bench)
    @triton.jit
    def {name}(x, out, n, FAULT: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(FAULT != "does not compile")
        at = tl.arange(0, BLOCK)
        values = tl.load(x + at, at < n) + (1.0 if FAULT == "plus one" else 0.0)
        tl.store(out + at, values, at < (n // 2 * 2 if FAULT == "odd" else n))
"""
HELPERS = """
    import os, signal, sys, torch, triton, triton.language as tl
    import veritune as vt

    def copies(kernel, n=8):
        x = torch.rand(n, device=DEVICE)
        kernel[(1,)](x, out := torch.zeros_like(x), n)
        return torch.equal(x, out)

    def bench(run, quantiles):
        return [print("timed") or 1.0]

    def refuse(arguments):
        raise triton.OutOfResources(2, 1, "shared memory")

    def configs(faults):
        return [
            triton.Config({"FAULT": fault, "BLOCK": 8 << n}, pre_hook=refuse if fault == "large" else None)
            for n, fault in enumerate(faults)
        ]
"""


def program_with(folder, device, body, **kernels):
    """The command for a program with kernels that copy, each with a config for each of its faults."""
    defined = "".join(KERNEL.format(name=name, faults=faults) for name, faults in kernels.items())
    return [
        "--",
        sys.executable,
        write(folder / "program.py", (HELPERS + defined + body).replace("DEVICE", repr(device))),
    ]


def results_in(folder):
    return {each["kernel"]: each for each in json.loads((folder / "r.json").read_text())}


@pytest.mark.triton
@pytest.mark.slow
def test_a_check_finds_a_fault_at_any_size_stores_nothing_and_can_be_reproduced(tmp_path, device):
    program = """
    print(copies(fine), copies(uneven), copies(uneven, 7), copies(uneven, 7), copies(alone))
    sys.exit(int(os.environ.get("STATUS", 0)))
    """
    fine = ["does not compile", "", "", "large", "large"]
    command = program_with(tmp_path, device, program, uneven=["odd", "", ""], fine=fine, alone=[""])
    done = veritune("run", "--check", "--results", "r.json", "--db", "none.db", *command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "True True True True True\n"), done.stderr
    assert not (tmp_path / "none.db").exists()
    results = results_in(tmp_path)
    statuses = {name: each["status"] for name, each in results.items()}
    assert statuses == {"fine": "passed", "uneven": "wrong", "alone": "unchecked"}
    assert [each["config"]["FAULT"] for each in results["uneven"]["rejected"]] == ["odd"]
    assert "wrong uneven: its one key: 1 of 3 configs, on x [7], out [7], in tests/" in done.stderr
    assert "could not check fine: its one key: FAULT=does not compile" in done.stderr
    assert "fine: its one key: 2 configs too large for this GPU" in done.stderr
    assert re.search(
        r"note on uneven: its one key: The vote went against the default, [^,]*=3\. If", done.stderr
    )

    _, *words = shlex.split(done.stderr.partition("Reproduce with: ")[2])
    again = veritune(*words, cwd=tmp_path, env={"STATUS": "7"})
    assert again.returncode == 7
    assert "rejected uneven: FAULT=odd" in again.stderr and "skipped fine" in again.stderr


@pytest.mark.triton
@pytest.mark.slow
def test_triton_gets_skipped_and_disputed_keys_and_results_outlive_a_killed_program(tmp_path, device):
    program = """
    print(copies(skipped), copies(tied), flush=True)
    vt.refresh()
    for _ in range(9):
        copies(skipped)
    sys.stdout.flush()
    os.kill(os.getpid(), signal.SIGKILL)
    """
    command = program_with(tmp_path, device, program, skipped=["", ""], tied=["", "plus one"])
    (tmp_path / "r.json").write_text('[{"kernel": "k", "shape": {}, "status": "tuned"}]')
    options = ["--tune", "--skip", "sk*", "--skip", "tide", "--results", "r.json"]
    done = veritune("run", *options, *command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, 4 * "timed\n" + "True True\n"), done.stderr
    results = results_in(tmp_path)
    assert (results["skipped"]["status"], results["skipped"]["launches"]) == ("skipped", 10)
    assert (results["tied"]["status"], results["tied"]["rejected"]) == ("unverified", [])
    assert "1 to 1, with no majority. Triton tunes it, unchecked." in done.stderr
    assert "leave other keys to Triton, pass --tune --skip '*'." in done.stderr
    assert '"tide" matches no autotuned kernel' in done.stderr


@pytest.mark.triton
@pytest.mark.slow
def test_a_budget_is_shared_by_a_programs_processes(tmp_path, device):
    *_, program = program_with(tmp_path, device, "    print(copies(late))", late=["", ""])
    # This stands for an earlier process, whose tune took the whole budget.
    spend = "from veritune.tuner.autotune.event_log import record; record('k', 'spent', began=0, ended=999)"
    script = f'{sys.executable} -c "{spend}" && {sys.executable} {program}'
    done = veritune(
        "run", "--tune", "--budget", "999", "--results", "r.json", "sh", "-c", script, cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert results_in(tmp_path)["late"]["status"] == "deferred"
    assert "left over by the budget late: its one key" in done.stderr
    assert "No tune ended within this budget" in done.stderr


@pytest.mark.triton
@pytest.mark.slow
def test_a_forked_worker_reports_an_overwritten_input_that_it_read_again(tmp_path, device):
    program = """
    import multiprocessing

    @triton.autotune([triton.Config({"BLOCK": block}) for block in (8, 16, 32)], [])
    @triton.jit
    def spoils(x, out, BLOCK: tl.constexpr):
        tl.store(out, tl.load(x) + 1)
        if BLOCK == 32:
            tl.store(x, 0.0)

    def work():
        spoils[(1,)](x := torch.rand(1, device=DEVICE), torch.empty_like(x))
        print(bool(x))

    multiprocessing.get_context("fork").Process(target=work).start()
    """
    done = veritune("run", "--check", *program_with(tmp_path, device, program), cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "True\n"), done.stderr
    assert "rejected spoils: BLOCK=32" in done.stderr


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.full
def test_retune_spares_what_another_process_of_the_run_has_tuned(tmp_path, device):
    program = """
    from veritune.tuner.autotune import job

    if os.fork():  # The parent goes second, and first looks when the child's winner is there.
        os.wait()
        job.tune_launch = None
    print(copies(kernel))
    """
    done = veritune(
        "run", "--retune", *program_with(tmp_path, device, program, kernel=["", ""]), cwd=tmp_path
    )
    assert (done.returncode, done.stdout) == (0, "True\nTrue\n"), done.stderr


@pytest.mark.triton
@pytest.mark.slow
def test_the_summary_names_an_untuned_kernel_that_ended_the_program(tmp_path, device):
    program = """
    fatal.configs[0].pre_hook = lambda _: os._exit(9)
    copies(fatal)
    """
    done = veritune("run", *program_with(tmp_path, device, program, fatal=["", ""]), cwd=tmp_path)
    assert done.returncode == 9 and "no entry for fatal: its one key" in done.stderr


def test_the_summary_says_at_which_keys_a_config_was_rejected(capsys):
    def key(n, rejected):
        facts = {"config": {"B": 8}, "status": "wrong"}
        events = [Event("k", "rejected", "B=8 (wrong): it is.", "", facts)] * rejected
        return KeyResult("k", {"n": n}, {"missed": [f"n={n}"]}, rejected=events)

    print_summary([key(1, True), key(2, False), key(3, True)], [], "tune")
    summary = capsys.readouterr().err
    assert "rejected k: B=8 (wrong): it is. At n=1; n=3." in summary
    assert "with --tune" not in summary


@pytest.mark.triton
@pytest.mark.slow
def test_a_profile_ranks_the_kernels_of_all_processes_and_stores_nothing(tmp_path, device):
    program = """
    @vt.tunable(space={"BLOCK": [8, 16]}, shape=lambda x: {"n": len(x)})
    def declared(x, *, config):
        inner.fn[(1,)](x, torch.empty_like(x), len(x), "", config["BLOCK"])

    if os.fork():
        os.wait()
    x = torch.rand(8, device=DEVICE)
    for _ in range(50):
        plain.fn[(1,)](x, torch.empty_like(x), 8, "", 8)
    with vt.tuning() as results:
        print(copies(tunable), copies(alone), declared(x), results)
    """
    command = program_with(tmp_path, device, program, plain=[""], inner=[""], alone=[""], tunable=["", ""])
    done = veritune("run", "--profile", "--db", "none.db", *command, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, 2 * "True True None []\n"), done.stderr
    assert not (tmp_path / "none.db").exists()
    rows = re.findall(r"(?m)^(\w+) +[\d.]+% +[\d.]+ \w+ +(\d+) +(.*?) *$", done.stderr)
    assert {
        ("plain", "100", "out of reach: plain triton.jit"),
        ("tunable", "2", "could be tuned"),
        ("alone", "2", "out of reach: one config"),
        ("inner", "2", "could be tuned: vt.tunable"),
    } <= set(rows), done.stderr
    assert "could be tuned. Run `veritune run --tune" in done.stderr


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
        (["--check", "--budget", "3", "true"], "--budget is for --tune. Leave it out of --check."),
        (["--tune", "--budget", "nan", "true"], "budget must be a positive number"),
        (["--check", "--retune", "true"], "--tune and --check do not go together"),
        (["--results", __file__, "echo", "ran"], "is not a file of results"),
        (["--results", "/no/such/folder.json", "echo", "ran"], "Cannot write /no/such/folder.json"),
    ],
)
def test_bad_input_is_named(words, message):
    done = veritune("run", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_relative_url_names_one_file_wherever_the_command_goes(tmp_path):
    done = veritune("run", "--db", "sqlite:///here.db", "--", "printenv", "VERITUNE_DB", cwd=tmp_path)
    assert done.stdout == f"{tmp_path / 'here.db'}\n"


@pytest.mark.slow
def test_a_declared_kernel_that_missed_is_named_with_the_command_that_tunes_it(db):
    db.add(
        [Miss(scope=scope(), shape={"n": 1}, address="my.ops:k", counter="0" * 32, count=1, created="2999")]
    )
    done = veritune("run", "--tune", "--", "true")
    assert "as declared with vt.tunable: k. Run `veritune tune --misses`." in done.stderr
