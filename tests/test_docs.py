import re

import pytest
from programs import ROOT, python, write

PAGES = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in ("declaring", "tuning", "checks"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_example_runs(page, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    done = python(write(tmp_path / "example.py", example), env={"VERITUNE_ON_MISS": "error"})
    assert (done.returncode, done.stderr) == (0, "")
