"""An MkDocs hook that appends the generated references to their pages, which so stay plain Markdown."""

import re

import typer

from veritune.tuner.cli.app import app

# These classes also have internal members whose names look public.
MEMBERS = {
    "Database": ["best", "entries", "export", "import_", "sync", "diff", "prune"],
    "Kernel": ["lookup", "lookup_sizes"],
}


def on_page_markdown(markdown, page, **_):
    generate = {"python.md": python_reference, "cli.md": command_reference}.get(page.file.src_uri)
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
