import ast
import importlib.util
import sys
import zipfile
import zipimport

import pytest
from programs import load

from veritune.tuner.scope import sources
from veritune.tuner.scope.fingerprint import Fingerprint

SOURCE = '''
    import functools, torch, triton, triton.language as tl, veritune as vt

    SCALE, CALLS, LOG = 2, [], __file__ + ".log"
    TILES = {"small": 16}
    count, act = 0, torch.sin

    class Plan:
        def size(self):
            return 64

    @triton.jit
    def device_helper(v):
        return v + 1

    @triton.jit
    def device_code(x, N: tl.constexpr):
        tl.store(x, device_helper(N))

    @vt.tunable(space={"BLOCK": [1, 2]}, reference=lambda x: x * 2, version=1)
    def kernel(x: torch.Tensor, *, config):
        """Doubles."""
        global count
        count += 1
        CALLS.append(LOG)
        return WAYS["one"](x) * TILES["small"] + Plan().size(), device_code

    @functools.cache
    def later(x, shift=0):
        return act(x) * SCALE + shift

    WAYS = {"one": lambda x: later(x), "two": lambda x: x - 3}

    def unused():
        return 5
'''


def code(tmp_path, old="", new="", name="first"):
    assert old in SOURCE
    return load(tmp_path / name / f"{name}.py", SOURCE.replace(old, new, 1)).kernel.code.digest


@pytest.mark.triton
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("    SCALE,", "\n\n    # A comment.\n    SCALE,"),
        ("v + 1", "(v  +  1)  # in device code"),
        ("Doubles.", "Other words."),
        ("[1, 2]", "[4, 8, 16]"),
        ("x * 2", "x + x"),
        ("x: torch.Tensor", "x"),
        ("return 5", "return 6"),
        ("    def unused", "    globals().update(count=9); CALLS.append(1)\n    def unused"),
    ],
)
def test_what_does_not_change_the_code_does_not_change_its_fingerprint(tmp_path, old, new):
    assert code(tmp_path) == code(tmp_path, old, new, "second")


@pytest.mark.triton
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ Plan", "- Plan"),
        ("v + 1", "v + 2"),
        ("N: tl.constexpr", "N"),
        ("* SCALE +", "/ SCALE +"),
        ("shift=0", "shift=1"),
        ("= 2, []", "= 3, []"),
        ("torch.sin", "torch.cos"),
        ('"small": 16', '"small": 32'),
        ("x - 3", "x - 4"),
        ("return 64", "return 32"),
        ("version=1", "version=2"),
    ],
)
def test_a_change_to_anything_that_runs_changes_the_fingerprint(tmp_path, old, new):
    assert code(tmp_path) != code(tmp_path, old, new, "second")


def reading(tmp_path, name, above, below=""):
    head = "import fractions, functools, types, torch, veritune as vt"
    kernel = "@vt.tunable(space={'a': [1]})\ndef kernel(x, *, config): return T, __T"
    return load(tmp_path / f"{name}.py", "\n".join([head, above, kernel, below]))


@pytest.mark.parametrize(
    "source",
    [
        "T = {}\nT['step'] = ?",
        "T = []\nfor i in range(3): T.append(i * ?)",
        "T = {}\nBASE = ?\nif BASE: T.update(step=BASE)",
        "T = {}\ndef times(x, by): return x * by * ?\nT['a'] = functools.partial(times, by=1)",
        "T = types.MappingProxyType({'step': ?})",
        "T = slice(0, ?), fractions.Fraction(1)",
        "T = fractions.Fraction(1, ?)",
        "T = [torch.nn.ReLU, torch.nn.GELU][? - 2]()",
        "class T:\n  class Inner:\n    step = ?",
        "class T:\n  @functools.cached_property\n  def step(self): return ?",
        "__T = ?",
    ],
)
def test_a_constant_counts_however_it_is_put_together(tmp_path, source):
    one, other = (reading(tmp_path, f"fp_{value}", source.replace("?", value)) for value in "23")
    assert one.kernel.code.digest != other.kernel.code.digest


def test_a_table_keeps_its_fingerprint_while_its_script_runs_on(tmp_path):
    above = "T = []\nfor i in range(3): T.append(i)"
    below = "seen = set()\nfor i in range(2):\n  T.append(i); vt.refresh(); seen.add(kernel.code.digest)"
    main = "\nif __name__ == '__main__': T.append(9)"
    one, other = reading(tmp_path, "fp_on", above, below), reading(tmp_path, "fp_main", above, below + main)
    assert one.seen == other.seen == {one.kernel.code.digest}


def test_the_rank_and_the_clock_do_not_count_but_another_variable_does(tmp_path, monkeypatch):
    def digest(rank, tile):
        monkeypatch.setenv("LOCAL_RANK", rank)
        monkeypatch.setenv("TILE", tile)
        above = "import os, time\nRANK = int(os.environ['LOCAL_RANK'])\nT = f'{RANK} {time.time()}'"
        return reading(tmp_path, "fp_rank", f"{above}\n__T = os.getenv('TILE')").kernel.code.digest

    assert digest("0", "16") == digest("1", "16") != digest("0", "32")


def test_a_helper_in_another_module_counts_however_it_is_imported(tmp_path):
    def digests(factor):
        load(tmp_path / "fp_helpers.py", f"def times(x): return x * {factor}")
        module = load(
            tmp_path / "fp_user.py",
            """
            import fp_helpers, veritune as vt

            @vt.tunable(space={"a": [1]})
            def by_module(x, *, config):
                return fp_helpers.times(x)

            @vt.tunable(space={"a": [1]})
            def in_its_body(x, *, config):
                from fp_helpers import times
                return times(x)
            """,
        )
        return {module.by_module.code.digest, module.in_its_body.code.digest}

    assert not digests(2) & digests(30)


def test_a_file_edited_after_the_import_does_not_lend_its_fingerprint_to_the_running_code(tmp_path):
    running = load(tmp_path / "fp_edited.py", SOURCE).kernel
    (tmp_path / "fp_edited.py").write_text("# gone\n")
    assert running.code.digest == code(tmp_path)


def test_the_normal_form_is_pinned_because_stored_entries_depend_on_it():
    tree = ast.parse("def f(x): return g(x, k=None)[1:]").body[0].body
    assert sources.normal_form(tree, annotations=False) == (
        "[Return(value=Subscript(slice=Slice(lower=Constant(value=1)),value=Call(args=[Name(id='x')],"
        "func=Name(id='g'),keywords=[keyword(arg='k',value=Constant())])))]"
    )


def digest_of(tmp_path, preamble, body, run=False):
    source = f"import functools, numpy, torch, veritune as vt\n{preamble}\n"
    source += f"@vt.tunable(space={{'a': [1]}})\ndef kernel(x, *, config):\n    return {body}\n"
    kernel = load(tmp_path / "fp_case.py", source).kernel
    if run:
        kernel(1, config={})
    return kernel.code.digest


@pytest.mark.parametrize(
    ("preamble", "body"),
    [
        ("def h(x): return x + 111\nT = {'a': {'b': [h]}}", "T"),
        ("N = 111\nif True:\n    T = [N, 2]", "T"),
        ("N = 111\nT = {'calls': 0, 'n': N}", "T.update(calls=1)"),
        ("T = {}\ndef h(): return 111\nT['h'] = h", "T"),
        ("class C:\n    tile = 111\nT = {'c': C}", "T"),
        ("def make(t): return lambda: t\nh = make([111])", "h"),
        ("def h(t=[111]): return t", "h"),
        ("N = numpy.float32(111)", "N"),
        ("@functools.singledispatch\ndef h(x): pass\n@h.register(int)\ndef _(x): return 111", "h"),
        ("@torch.autocast('cpu', enabled=111 > 200)\ndef h(x): pass", "h"),
    ],
)
def test_tables_classes_and_wrappers_are_seen_through(tmp_path, preamble, body):
    assert digest_of(tmp_path, preamble, body) != digest_of(tmp_path, preamble.replace("111", "2222"), body)


@pytest.mark.parametrize(
    ("preamble", "body"),
    [
        ("W = None\ndef fill():\n    global W\n    W = 3", "W, fill()"),
        ("C = {}\ndef h(): pass", "C.setdefault(x, h), C.setdefault(2, lambda: x)"),
        ("C = {}\ndef put(cache): cache[1] = 2", "put(C)"),
        ("def h(seen=[]): seen.append(1)", "h()"),
        ("def make(calls): return lambda: calls.append(1)\nh = make([])", "h()"),
    ],
)
def test_having_run_does_not_change_the_fingerprint(tmp_path, preamble, body):
    assert digest_of(tmp_path, preamble, body) == digest_of(tmp_path, preamble, body, run=True)


def test_a_large_library_is_not_read_whole(tmp_path):
    source = "import sympy, veritune as vt\n"
    source += "k = vt.tunable(space={'a': [1]}, name='k')(lambda *, config: sympy.simplify(1))"
    assert len(load(tmp_path / "fp_library.py", source).k.code.functions) < 5


def test_a_module_in_a_zip_file_has_the_fingerprint_that_it_has_on_disk(tmp_path):
    source = "def helper(x):\n    return x + 1\ndef kernel(x):\n    return helper(x)\n"
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        wheel.writestr("zipped_kernel.py", source)
    spec = zipimport.zipimporter(str(tmp_path / "a.whl")).find_spec("zipped_kernel")
    zipped = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(zipped)
    unpacked = load(tmp_path / "unpacked_kernel.py", source)
    assert Fingerprint(zipped.kernel).digest == Fingerprint(unpacked.kernel).digest
