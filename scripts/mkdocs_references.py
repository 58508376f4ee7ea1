"""An MkDocs hook that appends the references and the examples to their pages, which stay plain Markdown."""

import re
from pathlib import Path

import typer

from veritune.tuner.cli.app import app

EXAMPLES = Path(__file__).parents[1] / "examples"
# These classes also have internal members whose names look public.
MEMBERS = {
    "Database": ["best", "entries", "export", "import_", "sync", "diff", "prune"],
    "Kernel": ["lookup", "lookup_sizes"],
}


def on_page_markdown(markdown, page, **_):
    # The examples' folder is not on the site, so links to it go to the page that shows their source.
    markdown = re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](examples.md#\1py)", markdown)
    generators = {"python.md": python_reference, "cli.md": command_reference, "examples.md": example_sources}
    generate = generators.get(page.file.src_uri)
    return "\n\n".join([markdown, *generate(markdown)]) if generate else markdown


def python_reference(markdown):
    """mkdocstrings' directive for each name on the page, in the page's order."""
    yield "## Names"
    for name in re.findall(r"`vt\.(\w+)`", markdown):
        options = f"\n    options:\n      members: {MEMBERS[name]}" if name in MEMBERS else ""
        yield f"::: veritune.{name}{options}"


def command_reference(markdown):
    yield "## Commands"
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"veritune {name}", terminal_width=90)
        yield f"### veritune {name}\n\n```text\n{command.get_help(context)}\n```"


def example_sources(markdown):
    for file in sorted(EXAMPLES.glob("*.py")):
        yield f"## {file.name}\n\n```python\n{file.read_text()}```"
