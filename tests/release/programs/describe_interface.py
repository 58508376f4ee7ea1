"""Prints the public Python names, the commands and the environment variables, as `breaks` compares them."""

import inspect
import json
import re
from pathlib import Path

import typer
from internals import typer_app

import veritune as vt

# The methods and fields that the manual and the docstrings give for each public class.
MEMBERS = {
    "Call": "args kwargs",
    "Database": "best entries export import_ sync diff prune",
    "Entry": "id kernel device dtype format kind scope bucket config shape cache time_us default_us "
    "reference_us evidence judge checked runs notes search origin replaces to_json",
    "Kernel": "__call__ name lookup lookup_sizes",
    "Lookup": "config source reason entry",
    "Result": "kernel shape dtype device winner time_us default_us reference_us trials rejected notes error "
    "entry study seconds log to_json",
    "Submission": "wait refresh cancel",
    "Trial": "config status time_us reason compile_s",
}
# Programs make these. Only veritune makes the other classes, so their arguments may change.
CONSTRUCTED = ("Call", "Database", "Trial")


def describe_function(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    positional = [p for p in named if p.kind is not p.KEYWORD_ONLY]

    def name(p):
        return f"#{positional.index(p)}" if p.kind is p.POSITIONAL_ONLY else p.name

    return {
        "positions": {name(p): index for index, p in enumerate(positional)},
        "keywords": [p.name for p in named if p.kind is not p.POSITIONAL_ONLY],
        "variadic": [p.kind.name for p in parameters if p not in named],
        "defaults": {name(p): repr(p.default) for p in named if p.default is not p.empty},
        "demands": [name(p) for p in named if p.default is p.empty],
    }


def describe_class(name, kind):
    instances = {"Call": vt.Call(), "Kernel": vt.kernels.matmul}  # Their fields are set in `__init__`.
    fields = {field for base in kind.__mro__ for field in inspect.get_annotations(base)}
    fields |= set(dir(instances.get(name, kind)))
    members = {
        member: describe_function(value)
        if inspect.isfunction(value := getattr(kind, member, None))
        else "field"
        for member in MEMBERS.get(name, "").split()
        if member in fields
    }
    bases = [b.__name__ for b in kind.__mro__[1:] if b.__module__ == "builtins" or b.__name__ in vt.__all__]
    return {"bases": bases, "members": members} | (describe_function(kind) if name in CONSTRUCTED else {})


def describe_python():
    names = {}
    for name in vt.__all__:
        value = getattr(vt, name)
        names[name] = describe_class(name, value) if isinstance(value, type) else describe_function(value)
    for name in vt.kernels.__all__:
        kernel = getattr(vt.kernels, name)
        names[f"kernels.{name}"] = describe_function(inspect.unwrap(kernel)) | {"name": kernel.name}
    return names | {"__version__": type(vt.__version__).__name__}


def takes_many(parameter):
    return parameter.multiple or parameter.nargs < 0


def accepts(command, parameter, text):
    try:
        parameter.process_value(typer.Context(command), (text,) if takes_many(parameter) else text)
    except typer.BadParameter:
        return False
    return True


def describe_command(command):
    """An option is known by each of its spellings, and an argument by its position."""
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    described = {"demands": []}
    for p in command.params:
        is_flag = getattr(p, "is_flag", False)
        for name in [f"#{arguments.index(p)}"] if p in arguments else [*p.opts, *p.secondary_opts]:
            described["demands"] += [name] * p.required
            described[name] = {
                "takes": "nothing" if is_flag else "many" if takes_many(p) else "one",
                "accepts": [
                    text for text in ("0", "1", "1.5", "word") if not is_flag and accepts(command, p, text)
                ],
            } | ({} if p.required else {"default": p.default})
    return described


def describe_commands():
    group = typer.main.get_command(typer_app())
    return {name: describe_command(each) for name, each in ({"veritune": group} | group.commands).items()}


def describe_variables():
    """Those that the manual lists and the source reads."""
    package = Path(vt.__file__).parent
    source = "".join(path.read_text() for part in package.iterdir() for path in part.glob("**/*.py"))
    manual = (package.parents[1] / "docs" / "cli.md").read_text()
    listed = set(re.findall(r"`((?:VERITUNE|TRITON)_\w+)`", manual))
    return sorted(name for name in listed if f'"{name}"' in source)


print(
    json.dumps(
        {"python": describe_python(), "commands": describe_commands(), "variables": describe_variables()}
    )
)
