"""A Python that has imported torch, and forks a process for each program: the import takes seconds.

Each line of standard input is JSON: [words, environment, working directory, folder]. The words are Python's
own, and start with -m, -c or a script. The program's output goes to the files "1" and "2" in the folder, and
its exit status is printed here. It runs in the main thread and ends as any program does.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys
import types

SECONDS = 400


def fork_for_each_line():
    """Returns the words of one program, in its own process."""
    for line in sys.stdin:
        words, environment, cwd, folder = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for number, path in enumerate([os.devnull, f"{folder}/1", f"{folder}/2"]):
            with open(path, "a" if number else "r") as file:
                os.dup2(file.fileno(), number)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(cwd)
        signal.alarm(SECONDS)
        return words
    os._exit(0)


def run(words):
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    match words:
        case ["-m", module, *rest]:
            sys.path[0], sys.argv = os.getcwd(), ["-m", *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", source, *rest]:
            sys.path[0], sys.argv = "", ["-c", *rest]
            exec(compile(source, "<string>", "exec"), vars(main))
        case [script, *_]:
            main.__file__ = os.path.abspath(script)
            sys.path[0], sys.argv = os.path.dirname(main.__file__), words
            with open(script, "rb") as file:
                code = compile(file.read(), main.__file__, "exec")
            exec(code, vars(main))


if __name__ == "__main__":
    gc.disable()
    for name in ("torch", "optuna", "typer", "redis"):
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    run(fork_for_each_line())
