"""A new kernel language is one `Compiler`: nothing else has to know of it."""

import pytest
import torch
from programs import load

import veritune as vt
from veritune.storage.compilers import installed, is_behind
from veritune.tuner import compilers
from veritune.tuner.failures import Cause
from veritune.tuner.lookup.staleness import Staleness

# A language whose programs are Python expressions in `x`. It registers itself, so that children know it too.
LANGUAGE = """
    import torch, veritune as vt
    from veritune.tuner import compilers
    from veritune.tuner.compilers.protocol import Compiler, Recognised
    from veritune.tuner.failures import Cause

    class Program:
        def __init__(self, text):
            self.text = text

        def __call__(self, x, unroll):
            if unroll > 2:
                raise SyntaxError("pages of source\\nerror: cannot unroll so far")
            return eval(self.text, {"x": x})

    class Toy(Compiler):
        name, title, release = "toy", "Toy", "1.0"

        def recognise(self, value):
            return Recognised(self, value.text) if isinstance(value, Program) else None

        def version(self, *, on_cpu):
            return f"toy {self.release}"

        def diagnose(self, error):
            return Cause.COMPILE_ERROR if isinstance(error, SyntaxError) else None

        def summarise(self, error):
            return (error, error.msg.splitlines()[-1]) if isinstance(error, SyntaxError) else None

    compilers.KNOWN["toy"] = Toy()
    program = Program("x + x")

    @vt.tunable(space={"unroll": [1, 2, 4]}, reference=lambda x: 2 * x, inputs=lambda n: (torch.randn(n),))
    def double(x, *, config):
        return program(x, config["unroll"])
"""
MIXED = """
    import torch, toy_language, veritune as vt
    from torch.utils.cpp_extension import load_inline

    @vt.tunable(space={"unroll": [1]}, reference=lambda x: 2 * x, inputs=lambda n: (torch.randn(n),))
    def mixed(x, *, config):
        return toy_language.program(x, config["unroll"]) if x.is_cpu else load_inline("other", "").run(x)
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield load(tmp_path / "toy_language.py", LANGUAGE)
    del compilers.KNOWN["toy"]


def test_a_new_language_is_tuned_scoped_and_served(toy):
    [result] = vt.tune(toy.double, [{"n": 8}], device="cpu")
    [rejected] = result.rejected
    assert (rejected.config, rejected.status) == ({"unroll": 4}, "failed")
    assert rejected.reason.startswith("SyntaxError: error: cannot unroll so far.")
    assert result.entry.scope.compiler == "toy 1.0"
    assert toy.double.lookup(x := torch.ones(8)).source == "exact"

    compilers.KNOWN["toy"].release = "2.0"
    vt.refresh()
    assert "other Toy version (tuned with toy 1.0, and this is toy 2.0" in toy.double.lookup(x).reason

    compilers.KNOWN["toy"].release, toy.program.text = "1.0", "x * 2"
    vt.refresh()
    assert "changed code" in toy.double.lookup(x).reason


@pytest.mark.slow
def test_each_compiler_of_a_kernel_counts_by_itself(toy, tmp_path, db):
    mixed = load(tmp_path / "mixed.py", MIXED).mixed
    [result] = vt.tune(mixed, [{"n": 8}], device="cpu")
    torchs = installed("torch")
    assert result.entry.scope.compiler == f"{torchs}, toy 1.0"
    assert Staleness(db.entries()).reason(result.entry) is None

    compilers.KNOWN["toy"].release = "2.0"
    vt.refresh()
    assert Staleness(db.entries()).reason(result.entry) == "toy 2.0 is installed"
    assert f"other Toy version (tuned with {torchs}, toy 1.0," in mixed.lookup(torch.ones(8)).reason


@pytest.mark.parametrize(
    ("compiler", "other", "expected"),
    [
        ("nvcc 12.8, triton 3.6.0", "nvcc 12.8, triton 3.9.0", True),
        ("nvcc 12.8, triton 3.9.0", "nvcc 12.8, triton 3.6.0", False),
        ("tilelang 0.1.16, nvcc 12.8", "tilelang 0.1.16, nvcc 13.0", True),
        ("triton 3.6.0+git9", "triton 3.6.0", False),
        ("triton 3.6.0", "tilelang 9.0", False),
    ],
)
def test_compilers_are_ordered_package_by_package(compiler, other, expected):
    assert is_behind(compiler, other) == expected


def test_plain_pytorch_is_the_compiler_of_a_kernel_that_uses_no_other():
    kernel = vt.tunable(space={"a": [1]})(identity)
    assert not kernel.code.builds_binaries
    assert (
        compilers.version(kernel.code.compilers, on_cpu=True)
        == f"torch {torch.__version__.partition('+')[0]}"
    )


def identity(x, *, config):
    return x


def test_running_out_of_memory_is_told_by_the_type_of_the_error_and_not_by_its_words():
    wrapped = ValueError("while running")
    wrapped.__cause__ = torch.OutOfMemoryError("no room")
    errors = [MemoryError(), wrapped, RuntimeError("OutOfMemoryError")]
    assert list(map(compilers.diagnose, errors)) == [Cause.OUT_OF_MEMORY, Cause.OUT_OF_MEMORY, Cause.RAISED]


def test_a_kernel_gets_a_stored_configs_parameters_in_the_order_declared():
    @vt.tunable(
        space={"scale": [2], "offset": [0]},
        shape=lambda x: {"n": len(x)},
        inputs=lambda n: (torch.randn(n),),
        reference=lambda x: 2 * x,
    )
    def double(x, *, config):
        scale, offset = config.values()  # As code that makes a compiler's macros of them depends on it.
        return scale * x + offset

    vt.tune(double, [{"n": 8}], device="cpu")
    assert [each.status for each in vt.verify(double, device="cpu")] == ["ok"]
    assert double.lookup(x := torch.ones(8)).source == "exact" and torch.equal(double(x), 2 * x)
