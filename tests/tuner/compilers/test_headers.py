"""Which of the author's C++ files a fingerprint finds, and what a job says of unknown compilers."""

import shutil
import subprocess

import pytest
from programs import load, write

import veritune as vt
from veritune.tuner.compilers import headers, toolkit
from veritune.tuner.scope.fingerprint import Fingerprint

LOADER = """
    import os, pathlib
    HERE = pathlib.Path(__file__).parent
    FLAGS = [f"-I{{HERE}}/csrc/include", "-O3"]
    ABSOLUTE = f'#include "{{HERE}}/csrc/include/tile.cuh"'

    def build():
        from torch.utils import cpp_extension as extensions
        return extensions.load_inline("k", {source}, {where})
"""
INCLUDES = repr('#include <stdio.h>\n#include "tile.cuh"')


@pytest.mark.parametrize(
    ("source", "where"),
    [
        (INCLUDES, "extra_cflags=FLAGS"),
        (INCLUDES, "extra_cflags=['-I', os.path.join(os.path.dirname(__file__), 'csrc', 'include')]"),
        (INCLUDES, "extra_include_paths=[HERE / 'csrc' / 'include']"),
        ("(HERE / 'csrc/k.cu').read_text()", "verbose=True"),
        ("ABSOLUTE", "verbose=True"),
        ("""f'#include "{HERE}/csrc/include/tile.cuh"\\n'""", "verbose=True"),
    ],
)
def test_a_header_counts_by_its_contents_wherever_the_checkout_is(tmp_path, source, where):
    write(tmp_path / "a/ops/csrc/k.cu", '#include "include/tile.cuh"')
    write(tmp_path / "a/ops/csrc/include/tile.cuh", '#pragma once\n#include "sizes.h"')
    write(tmp_path / "a/ops/csrc/include/sizes.h", '#include "tile.cuh"\n#define N 1')
    write(tmp_path / "a/ops/csrc/include/unused.h", "")
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    def digest(checkout):
        module = load(tmp_path / checkout / "ops/loader.py", LOADER.format(source=source, where=where))
        return Fingerprint(module.build).digest

    write(tmp_path / "b/ops/csrc/include/unused.h", "// Edited.")
    assert digest("a") == digest("b")
    write(tmp_path / "b/ops/csrc/include/sizes.h", "#define N 2")
    assert digest("a") != digest("b")


def test_a_header_is_found_at_the_top_of_a_checkout_whose_package_is_under_src(tmp_path):
    header = write(tmp_path / "include/tile.cuh", "")
    where = "extra_include_paths=[HERE.parents[1] / 'include']"
    module = load(tmp_path / "src/ops/loader.py", LOADER.format(source=INCLUDES, where=where))
    assert list(Fingerprint(module.build).files) == [header]


@pytest.mark.parametrize("flag", ["--pre-include=tile.cuh", "-include tile.cuh", '-DTILE="tile.cuh"'])
def test_a_compile_reads_a_header_that_only_a_flag_names(tmp_path, flag):
    header = write(tmp_path / "tile.cuh", "")
    assert list(headers.read_by([""], [f"-I{tmp_path}", flag])) == [header]


def test_the_first_error_is_found_after_a_warning_in_a_folder_with_a_space():
    printed = '/my ops/a.h(1): warning #1105-D: unused\n/my ops/a.h(2): error: identifier "b" is undefined'
    assert toolkit.first_error(printed) == 'a.h(2): error: identifier "b" is undefined'


def test_the_toolkits_own_headers_are_left_to_its_version(tmp_path):
    write(tmp_path / "cuda/cuda_runtime.h", "")
    assert headers.included(["#include <cuda_runtime.h>"], headers.paths_in([f"-I{tmp_path}/cuda"])) == {}


@pytest.mark.parametrize("held", ["library", "library.run"])
def test_a_library_that_was_built_by_hand_and_loaded_on_import_is_of_an_unknown_compiler(tmp_path, held):
    source, file = write(tmp_path / "mine.c", "void run() {}"), tmp_path / "mine.so"
    subprocess.run(["gcc", "-shared", source, "-o", file], check=True)
    program = f"import ctypes\nlibrary = ctypes.CDLL('{file}')\nheld = {held}\ndef launch(): return held"
    code = Fingerprint(load(tmp_path / "by_hand.py", program).launch)
    assert code.unknown_compilers == {"the compiler of mine.so"}


OTHER_PACKAGE = """
    class Jit:
        def __init__(self, function):
            self.function = function

        def __call__(self, x):
            return self.function(x)
"""
UNKNOWN = """
    import subprocess, torch, veritune as vt, other_language

    @other_language.Jit
    def program(x):
        return x + x

    @vt.tunable(space={"a": [1]}, reference=lambda x: 2 * x, inputs=lambda n: (torch.randn(n),))
    def double(x, *, config):
        if x.is_cuda:
            from numba import cuda
            cuda.synchronize()
        subprocess.run(["gcc", "--version"], capture_output=True, check=True)
        return program(x)
"""


@pytest.mark.slow
def test_a_kernel_that_uses_an_unknown_compiler_gets_a_note(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "site-packages/other_language.py", OTHER_PACKAGE).parent)
    [result] = vt.tune(load(tmp_path / "unknown.py", UNKNOWN).double, [{"n": 8}], device="cpu")
    [note] = result.entry.notes  # On a busy machine, the result also remarks on gcc's times.
    assert note in result.notes
    assert note.startswith("The kernel compiles with gcc, numba and other_language, which veritune does not")
    assert "change the kernel's `version`" in note
