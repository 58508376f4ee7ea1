"""Every example and link of the README and the manual. support/pages.py says how a page marks its blocks."""

import contextlib
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import typer
from pages import PAGES, Page
from programs import ROOT, forked, veritune, write
from servers import RedisServer

import veritune as vt
from veritune.tuner.cli.app import app
from veritune.tuner.cli.loading import load_kernel
from veritune.tuner.jobs.job_file import read_job
from veritune.tuner.jobs.plan import plan

_REDIS = re.compile(r"rediss?://[^\s\"']*")


def _programs():
    for page in PAGES:
        if page.program(gpu=False):
            yield pytest.param(page, False, id=str(page))
        if any(block.gpu for block in page.blocks):
            yield pytest.param(page, True, id=f"{page}-gpu", marks=pytest.mark.gpu)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "gpu"), list(_programs()))
def test_the_python_examples_run(page, gpu, tmp_path):
    page.save_files(tmp_path)
    program = page.program(gpu)
    assert not re.search(r"https?://\w", program), "An example may reach only a server that its setup starts."
    with contextlib.ExitStack() as stack:
        if _REDIS.search(program):
            program = _REDIS.sub(stack.enter_context(RedisServer(tmp_path)).url, program)
        # The README says that its last call runs the winner.
        env = {"VERITUNE_ON_MISS": "error" if str(page) == "README.md" else "default"}
        done = forked(write(tmp_path / "example.py", program), env=env, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


@pytest.mark.slow
@pytest.mark.triton
def test_the_tutorial_goes_as_it_says(tmp_path):
    page = Page(ROOT / "docs/tutorial.md")
    page.save_files(tmp_path)
    assert (ROOT / "examples/softmax.py").read_text().endswith((tmp_path / "softmax.py").read_text())
    # What each command prints on any device. The rest of its output has times, which vary.
    promises = [
        "2 wrong, such as BLOCK=512",
        "checked by reference for cols=513-1024 rows=3-4",
        "no such bucket. Running the default config.",
        "softmax  cols=100 rows=3",
        "wrote 1 entry",
        "900 exact",
    ]
    for block, promise in zip(page.written_in("console"), promises, strict=True):
        command, shown = block.text.removeprefix("$ ").split("\n", 1)
        database, command = re.fullmatch(r"(?:VERITUNE_DB=(\S+) )?(.*)", command).groups("tutorial.db")
        program, *words = shlex.split(command)
        run = {"veritune": veritune, "python": forked}[program]
        done = run(*words, env={"VERITUNE_DB": database}, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert promise in shown and promise in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.triton
def test_the_example_programs_wrong_config_is_rejected():
    done = veritune("run", "--tune", "--", sys.executable, ROOT / "examples/autotuned_program.py")
    assert done.returncode == 0, done.stderr
    assert "rejected sum_rows: BLOCK=512" in done.stderr
    assert "is off by 0.000" in done.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if page.written_in("toml")], ids=str)
def test_the_job_files_are_read(page, tmp_path):
    page.save_files(tmp_path)
    for block in page.written_in("toml"):
        if block.file == "pyproject.toml":
            assert tomllib.loads(block.text)
        else:
            assert plan(read_job(write(tmp_path / (block.file or "job.toml"), block.text)), load_kernel)


def _parse(words):
    """As the command line does, short of running the command."""
    command = typer.main.get_command(app)
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    with contextlib.suppress(typer.Exit):  # --help and --version
        command.make_context("veritune", list(words))
        assert not hasattr(command, "commands"), f"There is no command {words}."


@pytest.mark.parametrize("page", [page for page in PAGES if any(page.commands())], ids=str)
def test_the_commands_are_understood(page):
    for words in page.commands():
        print("veritune", *words)
        _parse(words)


@pytest.mark.parametrize("line", ["A=1 veritune list --stale | head", "cd x && veritune tunes matmul"])
def test_a_stale_command_would_be_noticed(line, tmp_path):
    [words] = Page(write(tmp_path / "page.md", f"```sh\n{line}  # veritune list\n```\n")).commands()
    with pytest.raises(Exception, match=r"No such option|no command"):
        _parse(words)


def test_the_links_resolve():
    broken = []
    for page in PAGES:
        for link in page.links():
            name, _, anchor = link.partition("#")
            target = page.path.parent / name if name else page.path
            if not target.exists() or (anchor and anchor not in Page(target).anchors()):
                broken.append(f"{page}: {link}")
    assert not broken


@pytest.mark.slow
def test_the_site_builds_with_every_name_command_and_example(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    sections = {
        "python": [f"veritune.{name}" for name in vt.__all__],
        "cli": [f"veritune-{name}" for name in typer.main.get_command(app).commands],
        "examples": [f"{file.stem}py" for file in (ROOT / "examples").glob("*.py")],
    }
    for page, names in sections.items():
        html = (tmp_path / page / "index.html").read_text()
        assert names and [name for name in names if f'id="{name}"' not in html] == []


@pytest.fixture(scope="module")
def source():
    """All of it, with each string that is split over lines joined again."""
    files = [file for folder in ("storage", "tuner", "kernels") for file in (ROOT / folder).rglob("*.py")]
    return re.sub(r'"\n *f?"', "", "\n".join(file.read_text() for file in files))


def test_the_pages_that_the_source_names_exist(source):
    assert [name for name in re.findall(r"docs/[\w/-]+\.md", source) if not (ROOT / name).exists()] == []


def test_troubleshooting_quotes_real_messages(source):
    first_cells = re.findall(r"^\|(.*?)\|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = re.findall(r"`(.*?)`", "".join(first_cells))
    assert quotes
    assert [quote for quote in quotes if not all(part in source for part in quote.split("…"))] == []
