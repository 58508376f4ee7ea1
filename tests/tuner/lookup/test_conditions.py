"""A winner is served only under the conditions that it was checked under, and state splits no entries."""

import dataclasses
import itertools
import os
import textwrap

import pytest
import torch
from programs import load
from serving import scaling, winner

import veritune as vt
from veritune.storage.records import Entry
from veritune.tuner.lookup import assumptions
from veritune.tuner.scope.overlaps import describe_overlaps, with_overlaps

pytestmark = pytest.mark.filterwarnings("ignore::veritune.MissWarning")
X = torch.ones(16, 64)
HEAD = "import collections, dataclasses, enum, functools, logging, os, string, time, types, torch, veritune"
HEAD += ", configparser, heapq, re, sys, threading, copy, weakref, array, contextvars, ctypes, importlib, io"
_numbers = itertools.count()


def module(tmp_path, above, read, parameters="x"):
    """Its `kernel` evaluates `read`, and returns 2 if a stored winner ran."""
    kernel = f"@veritune.tunable(space={{'BLOCK': [1, 2]}})\ndef kernel({parameters}, *, config):\n"
    body = f"{textwrap.indent(read, '    ')}\n    return config['BLOCK']"
    return load(tmp_path / f"conditions_{next(_numbers)}.py", f"{HEAD}\n{above}\n{kernel}{body}")


def store(db, kernel, *args):
    """Stores a winner as a job would, with what it assumes."""
    entry, query = winner(kernel, 2, *args), kernel.query(vt.Call(*args))
    call = assumptions.sketch(kernel.declaration, kernel.declaration.signature.bind(vt.Call(*args)))
    seen = assumptions.Observation(dict(query.implied), set(), call)
    assumes = assumptions.record(entry, kernel.declaration, kernel.readings, seen)
    db.add([Entry.model_validate(entry.model_dump() | assumes)])
    vt.refresh()


CLASS = "class S:\n  def __init__(self, f): self.f = f\n"
LAZY = CLASS + "s = None\ndef get():\n  global s\n  if s is None: s = S(2)\n  return s\n"
SINGLETON = (
    CLASS + "  s = None\n  @classmethod\n  def get(cls):\n    if not cls.s: cls.s = S(2)\n    return cls.s\n"
)
SETUP = "rank = None\ndef setup():\n  global rank\n  rank = ?\nsetup()"
# What stands above the kernel, what it reads, where the value is, and what the miss must name.
SETTINGS = [
    (CLASS + "s = S(2)", "s.f", "s.f", "s.f is 3, tuned as 2"),
    (CLASS + "s = S(S(2))", "t = s.f; t.f", "s.f.f", "s.f.f"),
    (CLASS + "s = S({'a': [1, 2]})", "s.f['a'][1]", "s.f['a'][1]", "s.f['a']"),
    (CLASS + "s = [S(2)]\ndef get(): return s[0]", "get().f", "s[0].f", "s[0].f"),
    (CLASS + "s = S(2)\nget = functools.cache(lambda: s)", "get().f", "s.f", "s.f"),
    (CLASS + "@functools.cache\ndef get(): return S(2)\nget()", "get().f", "get().f", "get().f"),
    (CLASS + "  def set(self, f): self.f = f\ns = S(2)", "s.f", "s.f", "s.f"),
    (CLASS + "  @property\n  def g(self): return self.f\ns = S(2)", "s.g", "s.f", "s.f"),
    (CLASS + "s = S(2)", "S(s.f).f", "s.f", "s.f"),
    (CLASS + "s = S(2)", "ctx = S(0); ctx.f = s.f", "s.f", "s.f"),
    (CLASS + "s = S(2)", "getattr(s, 'fg'[0])", "s.f", "s.f"),
    (CLASS + "s = S(2)\nh = functools.partial(lambda o: o.f, o=s)", "h()", "s.f", "keywords['o'].f"),
    ("class S:\n  __slots__ = ('f',)\ns = S(); s.f = 2", "s.f", "s.f", "s.f"),
    ("class S:\n  def g(self): return self.__f\ns = S(); s._S__f = 2", "s.g()", "s._S__f", "s._S__f"),
    ("class S:\n  F = 2", "S.F", "S.F", "S.F is 3"),
    ("class S:\n  F = 2\ns = S()", "s.F", "s.F", "s.F is 3"),
    ("@dataclasses.dataclass\nclass S:\n  f: int = 2\ns = S()", "s.f", "s.f", "s.f"),
    ("s = types.SimpleNamespace(f=2)\ndef get(o): return vars(o)", "get(s)", "s.f", "s.f"),
    ("s = types.SimpleNamespace(**{f'f{n}': 2 for n in range(99)})", "vars(s)", "s.f98", "or one after it"),
    ("s = types.SimpleNamespace(f=2)", "s.f", "s.f", "s.f"),
    ("s = threading.local(); s.f = 2", "s.f", "s.f", "s.f"),
    (LAZY + "get()", "get().f", "get().f", "s.f is 3"),
    (SINGLETON + "S.get()", "S.get().f", "S.get().f", "S.s.f is 3"),
    (CLASS + "s = S(2)", "'int f = {s.f};'.format(s=s)", "s.f", "s.f"),
    (CLASS + "s = S(2)", "match s:\n  case S(f=2): pass", "s.f", "s.f"),
    ("T = collections.ChainMap({}, {'f': 2})", "T['f']", "T['f']", "T['f']"),
    ("T = collections.UserDict(f=2)", "T['f']", "T['f']", "T['f']"),
    ("s = torch.nn.LeakyReLU(2)", "s(x)", "s.negative_slope", "s.negative_slope"),
    ("T = {}\ndef fill(): T['f'] = 2\nfill()", "T['f']", "T['f']", "T['f']"),
    ("T = {}\nT['f'] = 2", "T.get('f')", "T['f']", "T['f'] is 3, tuned as 2"),
    ("T = {'calls': 0, 'f': 2}", "T['calls'] += T['f']", "T['f']", "T['f']"),
    ("T = {'f': 2}", "T.setdefault('f', 1)", "T['f']", "T['f'] is 3"),
    (CLASS + "s = S({'f': 2})", "s.f.setdefault('f', 1), s.f.setdefault('g', 1)", "s.f['f']", "s.f['f']"),
    ("T = {'f': 2}", "T[x.shape] = T['f']", "T['f']", "T['f'] is 3"),
    ("T = {'f': 2}", "T.update(last=time.time()); T['f'], T['last']", "T['f']", "T['f'] is 3"),
    ("T = {'calls': 0, 'f': 2}", "t = T; t['calls'] += t['f']", "T['f']", "changed code"),
    ("T = [2]", "parts = [T]; parts.append(1)", "T[0]", "changed code"),
    ("T = [[2]]", "row = T[0]; row = list(row); row.append(1)", "T[0][0]", "changed code"),
    ("T = collections.defaultdict(int, {1: 2})", "T[len(x)], T[1]", "T[1]", "T[1] is 3"),
    (CLASS + "s = S(2); s.n = 0", "n = 'n'; setattr(s, n, getattr(s, n) + s.f)", "s.f", "s.f is 3"),
    ("B = bytearray([2])", "B[0]", "B[0]", "B is"),
    ("B = array.array('i', [2])", "B[0]", "B[0]", "B is"),
    ("F = ctypes.c_int(2)", "F.value", "F.value", "F is 3"),
    ("class T(dict): pass\nt = T(); t.f = 2", "t.f", "t.f", "t.f is 3"),
    (CLASS + "  def __pow__(self, n): return self.f\ns = S(2)", "s**2", "s.f", "s.f is 3"),
    (CLASS + "  def __str__(self): return str(self.f)\ns = S(2)", "f'int f = {s};'", "s.f", "s.f is 3"),
    ("T = {'f': 2}; get = T.get", "get('f')", "T['f']", "['f'] is 3"),
    (CLASS + "s = S(2); V = contextvars.ContextVar('V', default=s)", "V.get().f", "s.f", "V.f is 3"),
    (CLASS + "s = S(2); r = weakref.ref(s)", "r().f", "s.f", "r().f is 3"),
    (CLASS + "s = S(2); r = weakref.proxy(s)", "r.f", "s.f", "r.f is 3"),
    (CLASS + "s = S(2); T = weakref.WeakValueDictionary(s=s)", "T['s'].f", "s.f", "T['s'].f is 3"),
    ("rank = 2\ndef adapt(r):\n  global rank\n  rank = r", "rank", "rank", "changed code"),
    ("T = {'f': 2}", "T['f']", "T['f']", "changed code"),
    ("F = 2", "F", "F", "changed code"),
    ("m = types.ModuleType('m'); m.F = 2", "m.F", "m.F", "changed code"),
]


@pytest.mark.parametrize(("above", "read", "place", "named"), SETTINGS)
def test_a_setting_that_changes_is_a_miss_at_once(db, tmp_path, above, read, place, named):
    made = module(tmp_path, above, read)
    store(db, made.kernel, X)
    assert [made.kernel(X), made.kernel(X)] == [2, 2]
    exec(f"{place} = 3", vars(made))
    assert made.kernel(X) == 1
    assert named in made.kernel.lookup(X).reason
    exec(f"{place} = 2", vars(made))
    assert made.kernel(X) == 2


@pytest.mark.parametrize(
    ("above", "read"),
    [
        ("SOURCE = '// scale\\n?'", "SOURCE"),
        ("SOURCES = ('/* ? */',)", "SOURCES"),
        (CLASS + "s = S('__global__ void f() { g(?); }')", "s.f"),
        ("T = string.Template('int f = ?;')", "T.substitute()"),
        (CLASS + "s = S(enum.Enum('E', 'A B C')(?))", "s.f"),
        (CLASS + "s = S(collections.namedtuple('N', 'g')(?))", "s.f.g"),
        (CLASS + "s = S(slice(?))", "x[s.f]"),
        (SETUP.replace("?", "int(os.getenv('RANK', 0)) + ?"), "rank"),
        (SETUP.replace("?", "int(os.getenv('LORA_RANK') or ?)"), "rank"),
        ("T = string.Template('$x * ?')", "T.substitute(x=1)"),
        ("SOURCE = io.StringIO('int f = ?;')", "SOURCE.getvalue()"),
        ("V = contextvars.ContextVar('V'); V.set(?)", "V.get()"),
        ("R = re.compile('a{?}')", "R.match('aa')"),
        ("P = configparser.ConfigParser(); P.read_dict({'a': {'f': ?}})", "P.getint('a', 'f')"),
        ("N = ?\nF = torch.arange(N) * torch.randn(())", "F"),
        ("F = '? * {}'.format", "F(1)"),
        ("class E(enum.Enum):\n  A = 1\n  def f(self): return ?\nMODE = E.A", "MODE.f()"),
        (CLASS + "s = S([torch.contiguous_format, torch.channels_last][? - 2])", "s.f"),
        (CLASS + "s = S(lambda: ?)", "s.f()"),
        (CLASS + "s = S([torch.sin, torch.cos][? - 2])", "s.f(x)"),
        ("os.environ['LORA_RANK'] = str(?)\nR = int(os.environ['LORA_RANK'])", "R"),
    ],
)
def test_an_edited_setting_is_a_miss(db, tmp_path, monkeypatch, above, read):
    monkeypatch.setenv("LORA_RANK", "")
    store(db, module(tmp_path, above.replace("?", "2"), read).kernel, X)
    assert [module(tmp_path, above.replace("?", value), read).kernel(X) for value in "23"] == [2, 1]


@pytest.mark.parametrize(
    ("above", "read"),
    [
        ("", "os.environ['TILE']"),
        ("from os import getenv\nNAME = 'TILE'", "getenv(NAME)"),
        ("", "os.path.expandvars('-DTILE=${TILE}')"),
        ("from os.path import expandvars as expand\nFLAG = '$TILE'", "expand(FLAG)"),
        ("", "os.environb[b'TILE']"),
        ("", "os.environ.setdefault('TILE', '16')"),
        ("", "os.environ.copy()['TILE']"),
        ("", "os.getenvb(b'TILE')"),
        ("from os import environ as E", "'TILE' in E"),
        ("def flag(name): return os.environ.get(name)", "flag('TILE')"),
        ("@functools.lru_cache\ndef tile(): return os.getenv('TILE')", "tile()"),
    ],
)
def test_two_values_of_a_variable_each_have_their_entry(db, tmp_path, monkeypatch, above, read):
    kernel, ran = module(tmp_path, above, read).kernel, []
    for tuned in ("16", "32"):
        monkeypatch.setenv("TILE", tuned)
        ran.append(kernel(X))
        store(db, kernel, X)
    for value in ("16", "64", "32"):
        monkeypatch.setenv("TILE", value)
        ran.append(kernel(X))
    assert ran == [1, 1, 2, 1, 2]
    monkeypatch.setenv("TILE", "hunter2")
    assert "$TILE is #" in kernel.lookup(X).reason
    assert b"hunter2" not in kernel.query(vt.Call(X)).scope.body


@pytest.mark.parametrize(
    ("above", "read"),
    [
        (CLASS + "s = S(0)", "s.f += 1; s.f % 2"),
        (CLASS + "  def bump(self): self.f = self.f + 1\ns = S(0)", "s.bump()"),
        (CLASS + "s = S({})", "s.f[len(s.f)] = 1"),
        (CLASS + "s = S([])\ndef put(seen): seen.append(1)", "put(s.f)"),
        ("class S:\n  calls = 0", "S.calls += 1; S.calls"),
        ("class S:\n  n = 0\n  def bump(self): type(self).n += 1; return self.n\ns = S()", "s.bump()"),
        (CLASS + "  def __setitem__(self, k, v): self.f[k] = v\ns = S({})", "s[len(s.f)] = 1"),
        (
            CLASS + "  g = property(lambda s: s.f)\n  @g.setter\n  def g(self, v): self.f = v\ns = S(0)",
            "s.g += s.g + 1",
        ),
        ("T = {'rank': int(os.environ['RANK']), 'f': 2}", "T['rank']"),
        (
            "D = dataclasses.make_dataclass('D', ['rank'], frozen=True)\nd = D(int(os.getenv('RANK')))",
            "d.rank",
        ),
        ("class S:\n  @functools.cached_property\n  def f(self): return time.time()\ns = S()", "s.f"),
        ("C = {}\ndef cache(): return C", "mine = cache(); mine[len(mine)] = 1"),
        ("C = collections.Counter()", "C['calls'] += 1"),
        ("log = logging.getLogger(__name__)", "log.name, log.level"),
        (CLASS + "s = S(time.time())", "if s.f < 0: print(s.f)"),
        (CLASS + "s = S(1); s.step = time.time()", "s.f"),
        ("T = {}\ndef fill(): T.update(f=1, step=time.time())\nfill()", "T['f']"),
        (CLASS + "s = S(1); s.step = time.time()", "s.f, getattr(x, 'T'.upper())"),
        (CLASS + "s = S(__file__)", "s.f"),
        (CLASS + "s = S(time.time())", "if s.f < 0: sys.stderr.write('early')"),
        (CLASS + "s = S(str(time.time()))", "with torch.profiler.record_function(s.f): pass"),
        (
            CLASS + "s = S(os.path.relpath(__file__ + '.log'))",
            "with open(s.f, 'a') as file: file.write('run')",
        ),
        (CLASS + "s = S(0); s.device = 'cuda:' + os.environ['RANK']", "s.device"),
        ("", "os.getenv('HIP_VISIBLE_DEVICES'), os.getenv('MY_CACHE')"),
        ("V = contextvars.ContextVar('V', default=0)", "V.set(V.get() + 1)"),
        ("TRACE = io.StringIO()", "TRACE.write('run')"),
        ("N = ctypes.c_int(0)", "N.value += 1"),
        ("SEEN = []; add = SEEN.append", "add(1)"),
        ("H = []", "heapq.heappush(H, time.time())"),
        (LAZY, "get().f += 1"),
        (SETUP.replace("?", "int(os.environ['LOCAL_RANK'])"), "rank"),
        ("def get_rank(): return int(os.getenv('RANK'))\n" + SETUP.replace("?", "get_rank() or 0"), "rank"),
        ("C = collections.defaultdict(list)", "C[time.time()], C['all']"),
        (CLASS + "s = S(collections.defaultdict(int))", "s.f[len(s.f)]"),
        ("C = {}", "C.setdefault('f', 2), C.setdefault('start', time.time())"),
        ("C = {'calls': 0}", "mine = C; mine['calls'] += 1"),
        ("N = [0]\ndef bump(counts): counts[0] += 1", "bump(N)"),
        ("C = {'a': 0}", "for key in ['a']: C[key] += C['a'] + 1"),
        (CLASS + "s = S(0)", "for each in [s]: each.f = each.f + 1"),
        (CLASS + "s = S(0)\ndef bump(name): setattr(s, name, getattr(s, name) + 1)", "bump('f'); s.f"),
        (CLASS + "s = S(0)", "name = 'F'.lower(); setattr(s, name, getattr(s, name) + 1)"),
        ("", "os.environ['LOCAL_RANK'], os.getenv('RANK')"),
        (CLASS + "s = S(0); s.rank = int(os.environ['RANK'])", "s.rank"),
        ("class S:\n  def __init__(self): self.me = int(os.environ['RANK'])\ns = S()", "s.me"),
    ],
)
def test_state_and_the_rank_split_no_entries(db, tmp_path, monkeypatch, above, read):
    def kernel_of(rank):
        monkeypatch.setenv("RANK", rank)
        monkeypatch.setenv("LOCAL_RANK", rank)
        monkeypatch.setenv("HIP_VISIBLE_DEVICES", rank)
        monkeypatch.setenv("MY_CACHE", f"/scratch/{rank}")
        return module(tmp_path, above, read).kernel

    store(db, kernel_of("0"), X)
    kernel = kernel_of("1")
    assert [kernel(X), kernel(X), vt.refresh(), kernel(X)] == [2, 2, None, 2]


def test_a_counter_behind_an_alias_has_the_digest_of_its_first_value(tmp_path):
    above = "N = [0]\nclass Counter:\n  def bump(self, counts): counts[0] += 1"
    made = module(tmp_path, above, "Counter().bump(N)")
    made.N[0] = 7
    assert (
        made.kernel.code.digest == "d1cd423b3597b928f94479277d79d0d8"
    )  # As the release has it before any call.


def test_the_reading_ends_on_objects_that_do_not(tmp_path):
    endless = "class T(collections.UserDict):\n  def __getitem__(self, key): return lambda: key\nt = T(f=1)"
    reading = module(tmp_path, endless, "t['f']()").kernel.readings.reading({})[0]
    assert reading.unseen == {"more code than can be followed"}
    circular = "N = collections.namedtuple('N', 'f'); N.a, N.b, N.c = N(1), N(2), N(3)"
    assert not module(tmp_path, circular, "N.a, N.b, N.c").kernel.readings.reading({})[0].unseen


@pytest.mark.parametrize("read", ["sys.modules['m'].F", "importlib.import_module('m').F", "sys.argv[1]"])
def test_what_is_found_by_name_in_python_itself_is_said_to_be_unseen(tmp_path, read):
    [unseen] = module(tmp_path, "", read).kernel.readings.reading({})[0].unseen
    assert read.startswith(unseen.split("`")[1])


@pytest.mark.parametrize(
    ("above", "read", "unseen"),
    [
        (CLASS + "s = S(2)", "s.f = s.f or 1", {"s.f (which it also sets)"}),
        ("T = {'f': 2}", "T['f'] = T['f'] or 1", {"T['f'] (which it also sets)"}),
        ("F = 2", "global F; F = F or 1", {"F (which it also sets)"}),
        (CLASS + "s = S(0); N = 0; T = {'n': 0}", "global N; N += 1; s.f += 1; T['n'] += 1", set()),
        ("FLAG = os.path.abspath('flag')", "os.path.exists(FLAG)", {"the path in FLAG"}),
        (CLASS + "ALL = {S(2)}", "[s.f for s in ALL]", {"the objects in ALL"}),
    ],
)
def test_what_may_be_a_setting_and_is_no_condition_is_said_to_be_unseen(tmp_path, above, read, unseen):
    assert module(tmp_path, above, read).kernel.readings.reading({})[0].unseen == unseen


def test_a_variable_that_the_kernel_gives_a_default_is_the_same_before_and_after(db, tmp_path, monkeypatch):
    monkeypatch.setenv("TILE", "")
    del os.environ["TILE"]
    store(db, kernel := module(tmp_path, "", "os.environ.setdefault('TILE', '16')").kernel, X)
    assert [kernel(X), kernel(X), os.environ["TILE"]] == [2, 2, "16"]


def test_the_default_dtype_counts_if_the_kernel_asks_for_it(db, tmp_path):
    store(db, kernel := module(tmp_path, "", "torch.get_default_dtype()").kernel, X)
    assert kernel(X) == 2
    torch.set_default_dtype(torch.float64)
    try:
        assert kernel(X) == 1 and "get_default_dtype() is torch.float64" in kernel.lookup(X).reason
    finally:
        torch.set_default_dtype(torch.float32)


OPTIONS = (
    CLASS
    + "class Layer(torch.nn.Module):\n  def __init__(self, f): super().__init__(); self.act = torch.nn.ELU(f)"
)


@pytest.mark.parametrize(
    ("made", "read"),
    [
        ("S(?)", "o.f"),
        ("S(?)", "o = copy.copy(o); o.f = o.f * 2"),
        ("S(?)", "mine = copy.deepcopy(o); mine.f *= 2"),
        ("S(?)", "vars(copy.copy(o))"),
        ("dataclasses.make_dataclass('D', ['f'])(?.0)", "dataclasses.asdict(dataclasses.replace(o))"),
        ("S(slice(?))", "x[o.f]"),
        ("[S(S(?))]", "o[0].f.f"),
        ("S([1, ?])", "o.f"),
        ("dataclasses.make_dataclass('D', ['f', 't'])(?.0, torch.ones(1))", "o.f"),
        ("collections.namedtuple('N', 'f')(?.0)", "o.f"),
        ("type('C', (), {'F': ?})()", "o.F"),
        ("Layer(?)", "o.act(x)"),
        ("Layer(1).train(? == 2)", "o.training"),
        ("(lambda f: lambda: f)(?)", "o()"),
        ("functools.partial(max, ?)", "o(1)"),
    ],
)
def test_the_attributes_of_an_argument_count(db, tmp_path, made, read):
    names = vars(module(tmp_path, OPTIONS, read, "x, o"))
    kernel, make = names["kernel"], lambda value: eval(made.replace("?", value), names)
    store(db, kernel, X, make("2"))
    assert [kernel(X, make(value)) for value in "23232"] == [2, 1, 2, 1, 2]


@dataclasses.dataclass
class Batch:
    tokens: int
    window: int = 8
    rate: float = 0.1
    name: str = ""


def test_an_attribute_is_no_condition_if_it_is_unread_a_size_or_unscoped(db):
    def attend(batch, *, config):
        return config["BLOCK"] + 0 * batch.tokens * batch.window

    declared = {"space": {"BLOCK": [1, 2]}, "shape": lambda batch: {"n": batch.tokens}, "buckets": "pow2"}
    kernel, free = (
        vt.tunable(**declared)(attend),
        vt.tunable(**declared, unscoped="batch", name="free")(attend),
    )
    store(db, kernel, batch := Batch(100))
    store(db, free, batch)
    assert [kernel(batch), kernel(Batch(101, rate=0.2)), kernel(Batch(200)), free(Batch(99, 0))] == [
        2,
        2,
        1,
        2,
    ]
    batch.window = 0
    assert kernel(batch) == 1
    assert "other attribute (batch.window is 0, tuned as 8)" in kernel.lookup(batch).reason


def test_a_repeated_call_with_an_object_or_a_function_is_not_planned_again(db, tmp_path, monkeypatch):
    made = module(tmp_path, OPTIONS, "o.f, act(x)", "x, o, act")
    store(db, made.kernel, X, made.S(1), layer := torch.nn.ELU())
    ran = [made.kernel(X, made.S(1), act) for act in (layer, torch.sin)]
    monkeypatch.setattr(made.kernel._dispatcher, "first_call", None)
    assert [made.kernel(X, made.S(1), act) for act in (layer, torch.sin)] == ran == [2, 1]


def test_an_overlap_with_what_is_written_is_a_miss(db):
    @vt.tunable(space={"BLOCK": [1, 2]}, outputs="out", shape=lambda x: {"n": len(x)})
    def add(x, y, out, *, config):
        return config["BLOCK"]

    memory = torch.ones(64)
    x, y, out = memory[:16], memory[16:32], memory[32:48]
    store(db, add, x, y, out)
    calls = [(x, y, out), (x, x, out), (x, y, x), (x, y, memory[28:44]), (x, [y], y), (x, y, out)]
    assert [add(*call) for call in calls * 2] == [2, 2, 1, 1, 1, 2] * 2
    assert "out overlaps y at 48 bytes, and did nowhere" in add.lookup(x, y, memory[28:44]).reason
    store(db, add, x, y, x)
    assert [add(y, x, y), add(x, y, y), add(x, y, memory[4:20])] == [2, 1, 1]


def test_overlaps_can_be_made_again_and_columns_of_one_matrix_do_not_overlap():
    q, k, _ = (fused := torch.ones(8, 12)).split(4, 1)
    assert describe_overlaps({"q": q, "k": k}, ["q"]) == {}
    described = describe_overlaps({"q": q, "k": fused[:, 2:6], "v": fused[1:, :4]}, ["q"])
    assert described == {"k overlaps q": "at 8 bytes", "v overlaps q": "at 48 bytes"}
    again = with_overlaps({name: torch.ones(8, 12)[:, :4] for name in "qkv"}, described)
    assert describe_overlaps(again, ["q"]) == described


def test_autocast_and_tf32_are_misses_until_they_are_tuned(db):
    kernel = scaling()
    store(db, kernel, X)
    with torch.autocast("cpu"):
        assert "other autocast (torch.autocast(cpu) is bfloat16, tuned as off)" in kernel.lookup(X).reason
        store(db, kernel, X)
        assert kernel.lookup(X).source == "exact"
        with torch.autocast("cpu", torch.float16):
            assert (
                kernel.lookup(X).source == kernel.lookup_sizes({"rows": 16, "cols": 64}).source == "default"
            )
    torch.set_float32_matmul_precision("high")
    try:
        assert "other TF32 setting" in kernel.lookup(X).reason
    finally:
        torch.set_float32_matmul_precision("highest")
    assert kernel.lookup(X).source == "exact"


def rows_that_hit(kernel):
    return [rows for rows in (9, 10, 12, 16) if kernel.lookup(X[:rows]).source == "exact"]


def test_where_may_be_edited_until_it_lets_a_winner_reach_more(db):
    def multiples_of(step):
        return scaling(where=lambda config, shape: config["BLOCK"] == 1 or shape["rows"] % step == 0)

    store(db, multiples_of(4), X)
    assert rows_that_hit(
        scaling(where=lambda config, shape: config["BLOCK"] < 2 or not shape["rows"] & 3)
    ) == [12, 16]
    assert rows_that_hit(multiples_of(8)) == [16]
    assert 10 not in rows_that_hit(multiples_of(2)) and 16 in rows_that_hit(scaling())
    assert "`where` now lets it run at" in scaling().lookup(X[:9]).reason


def test_shape_may_be_edited_until_a_size_means_something_else(db):
    store(db, scaling(), X)
    assert rows_that_hit(scaling(shape=lambda x: {"cols": x.size(1), "rows": len(x)})) == [9, 10, 12, 16]
    capped = scaling(shape=lambda x: {"rows": min(len(x), 16), "cols": x.shape[1]})
    assert "`shape` has changed" in capped.lookup(torch.ones(100, 64)).reason
    assert rows_that_hit(scaling(shape=lambda x: {"rows": len(x)}, inputs=None)) == []
