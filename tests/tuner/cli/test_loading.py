import sys

import pytest
from programs import python, write

from veritune.storage.errors import InputError
from veritune.tuner.cli.loading import load_kernel

KERNELS = """
    import veritune as vt

    one = vt.tunable(space={"n": [1]}, name="one")(lambda *, config: 1)
    two = vt.tunable(space={"n": [1]}, name="two")(lambda *, config: 2)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    for name in [name for name in sys.modules if name.startswith(("loaded", "_file_loaded"))]:
        del sys.modules[name]


def test_two_files_of_one_package_keep_their_relative_imports(tmp_path):
    write(tmp_path / "loaded/__init__.py", KERNELS)
    write(tmp_path / "loaded/a.py", "from . import one")
    write(tmp_path / "loaded/b.py", "from .a import one")
    assert load_kernel("loaded/a.py:one") is load_kernel("loaded/b.py:one")
    assert load_kernel("loaded/__init__.py:one") is load_kernel("loaded/a.py:one")


def test_each_file_runs_once_though_others_have_its_name(tmp_path):
    paths = [write(tmp_path / folder / "loaded.py", KERNELS) for folder in "abc"]
    ones, twos = ([load_kernel(f"{path}:{name}") for path in paths] for name in ("one", "two"))
    for path, one, two in zip(paths, ones, twos, strict=True):
        module = sys.modules[one.declaration.function.__module__]
        assert (module.__file__, module.one, module.two) == (str(path), one, two)


@pytest.mark.triton
def test_a_triton_kernel_is_refused_with_the_command_that_tunes_it(tmp_path):
    write(tmp_path / "loaded.py", "import triton\n@triton.jit\ndef bare(x):\n    pass\n")
    with pytest.raises(InputError, match="veritune run --tune"):
        load_kernel("loaded.py:bare")


@pytest.mark.slow
@pytest.mark.triton
def test_a_command_that_has_imported_triton_exits_without_a_report_of_leaks(tmp_path):
    file = write(tmp_path / "loaded.py", f"    import triton{KERNELS}")
    listed = python("-m", "veritune", "list", f"{file}:one", "--db", tmp_path / "tuned.sqlite")
    assert (listed.returncode, "leaked" in listed.stderr) == (0, False)
