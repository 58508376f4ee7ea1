"""The pages at the top of the repository and under docs/, read for their examples and links.

Readers do not see HTML comments, so these tell the tests what a block needs:

    <!-- gpu -->              the next Python block runs only where there is a GPU
    <!-- file: NAME -->       the next block is saved as NAME, beside the page's other examples
    <!-- setup                Python that runs at this point of the page
    x = torch.randn(8)
    -->
"""

import re
import shlex
import textwrap
from dataclasses import dataclass

from programs import ROOT

_FENCED = re.compile(
    r"(?:^ *<!-- (?:(?P<gpu>gpu)|file: (?P<file>\S+)) -->\s*?)?"
    r"^ *```(?P<language>\w*)[^\n]*\n(?P<text>.*?)^ *```$",
    re.M | re.S,
)
_SETUP = re.compile(r"^ *<!-- setup\n(?P<text>.*?)^ *-->", re.M | re.S)


@dataclass(frozen=True)
class Block:
    line: int
    text: str
    language: str = "python"
    gpu: str | None = None
    file: str | None = None


class Page:
    def __init__(self, path):
        self.path, source = path, path.read_text()
        self.prose = _SETUP.sub("", _FENCED.sub("", source))
        self.blocks = [
            Block(
                source.count("\n", 0, found.start("text")) + 1,
                **found.groupdict() | {"text": textwrap.dedent(found["text"])},
            )
            for found in sorted([*_FENCED.finditer(source), *_SETUP.finditer(source)], key=re.Match.start)
        ]

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    def written_in(self, *languages):
        return [block for block in self.blocks if block.language in languages]

    def program(self, gpu):
        """The Python blocks as one script, each on its own line of the page, so that a traceback names it."""
        script = ""
        for block in self.written_in("python", "py"):
            if not block.file and (gpu or not block.gpu):
                script += "\n" * (block.line - 1 - script.count("\n")) + block.text
        return script

    def save_files(self, folder):
        for block in self.blocks:
            if block.file:
                (folder / block.file).parent.mkdir(parents=True, exist_ok=True)
                (folder / block.file).write_text(block.text)

    def commands(self):
        """The words after each `veritune` that starts a shell command."""
        for block in self.written_in("sh", "bash", "shell", "console"):
            for line in block.text.replace("\\\n", " ").splitlines():
                if "veritune " in line and (block.language != "console" or line.startswith("$ ")):
                    yield from _veritune_commands(line.removeprefix("$ "))

    def links(self):
        targets = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", self.prose))
        return [target for target in targets if not re.match(r"\w+:", target)]

    def anchors(self):
        """As GitHub makes them from the headings."""
        headings = re.findall(r"^#+ +(.*)", self.prose, re.M)
        return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def _veritune_commands(line):
    words = shlex.shlex(re.sub(r" \d?>+(&\d| *\S+)", "", line), posix=True, punctuation_chars=True)
    words.whitespace_split = True
    command = []
    for word in [*words, ";"]:
        if set(word) <= set("();<>|&") and word:
            if command and command[0].rpartition("/")[2] == "veritune":
                yield command[1:]
            command = []
        elif command or not re.match(r"\w+=|(do|then)$", word):
            command.append(word)


PAGES = [Page(path) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])]
