"""Running veritune, and programs that use it, as a user would."""

import importlib.util
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*words, env=None, **options):
    environment = {k: v for k, v in (os.environ | (env or {})).items() if v is not None}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400, **options)


def veritune(*words, **options):
    return python("-m", "veritune", *words, **options)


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
