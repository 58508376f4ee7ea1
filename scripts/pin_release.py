"""Records what a release stores and offers, in tests/release/COMMIT, for the tests to hold later code to.

    git worktree add ../release COMMIT && ../release/scripts/setup dev
    ../release/.venv/bin/python scripts/pin_release.py

Run it with the release's own Python, and with redis-server on the PATH. It needs no GPU, and makes only what
the folder lacks. Never edit the folder to get a test to pass: a failure means that a user's data or program
would break.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import releases

import veritune as vt


def main():
    target = releases.FOLDER / released_commit()
    target.mkdir(exist_ok=True)
    for name, pin in PARTS.items():
        if not (target / name).exists():
            with tempfile.TemporaryDirectory() as scratch:
                pin(target / name, Path(scratch))
            print(f"Wrote {target / name}.")


def pin_kernels(file, scratch):
    kernels = {}
    for module in ("torch_kernels", "triton_kernels"):
        (scratch / module).mkdir()
        kernels[module] = releases.describe_kernels(module, scratch / module)
    save(file, kernels | {"autotuned_kernels": releases.describe_autotuned_kernels(scratch)}, depth=4)


def pin_interface(file, scratch):
    save(file, releases.describe_interface(scratch), depth=3)


def pin_http(file, scratch):
    save(file, releases.describe_http(scratch), depth=3)


PARTS = {"kernels.json": pin_kernels, "interface.json": pin_interface, "openapi.json": pin_http}


def released_commit():
    def git(*words):
        return subprocess.check_output(["git", *words], cwd=Path(vt.__file__).parent, text=True).strip()

    if git("status", "--porcelain", "--untracked-files=no"):
        sys.exit(f"The checkout of {vt.__file__} has changes. Pin a release as it was committed.")
    return git("rev-parse", "--short=7", "HEAD")


def save(path, value, depth):
    path.write_text(spread(value, depth) + "\n")


def spread(value, depth, indent=""):
    """JSON with a line for each item down to `depth`, which is short and still reads well in a diff."""
    if not (depth and value and isinstance(value, dict | list)):
        return json.dumps(value)
    is_dict = isinstance(value, dict)
    items = [(f"{json.dumps(k)}: ", v) for k, v in value.items()] if is_dict else [("", v) for v in value]
    lines = ",\n".join(f"{indent} {key}{spread(part, depth - 1, indent + ' ')}" for key, part in items)
    return f"{{\n{lines}\n{indent}}}" if is_dict else f"[\n{lines}\n{indent}]"


if __name__ == "__main__":
    main()
