"""Running veritune, and programs that use it, as a user would."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import warm_python

ROOT = Path(__file__).parents[2]
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "OMP_")
_idle_pythons = []


def python(*words, env=None, **options):
    """Runs a new interpreter. A variable that is None in `env` is unset."""
    command, seconds = [sys.executable, *map(str, words)], warm_python.SECONDS
    return subprocess.run(
        command, capture_output=True, text=True, env=_environment(env), timeout=seconds, **options
    )


def forked(*words, env=None, cwd=None, **options):
    """Like `python` and seconds faster, for a program that may find torch imported already."""
    if options or any(name.startswith(_READ_AT_START) for name in env or ()):
        return python(*words, env=env, cwd=cwd, **options)
    warm = _idle_pythons.pop() if _idle_pythons else _start_warm_python()
    with tempfile.TemporaryDirectory() as folder:
        request = [list(map(str, words)), _environment(env), os.path.abspath(cwd or "."), folder]
        print(json.dumps(request, default=os.fspath), file=warm.stdin, flush=True)
        status = int(warm.stdout.readline())
        _idle_pythons.append(warm)
        return subprocess.CompletedProcess(words, status, *(Path(folder, n).read_text() for n in "12"))


def veritune(*words, **options):
    return forked("-m", "veritune", *words, **options)


def _environment(changes):
    return {name: value for name, value in (os.environ | (changes or {})).items() if value is not None}


def _start_warm_python():
    command = [sys.executable, warm_python.__file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT, text=True)


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source))
    return path


def load(path, source):
    """A module from source, which no other process could import by its name."""
    spec = importlib.util.spec_from_file_location(path.stem, write(path, source))
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def processes_with(marker):
    """The live processes that inherited an environment variable."""
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        try:
            if marker.encode() in environ.read_bytes():
                found.append(int(environ.parent.name))
        except OSError:
            continue
    return found
