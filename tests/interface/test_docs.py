"""Each page's examples run in order, in an empty folder."""

import re
import shlex
from pathlib import Path

import pytest

from tests.toys import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = re.compile(r"^```(python|toml|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The demo runs at length from a wheel, and the studies have tests of their own.
SHORTER = {
    "run configs": ("--set", "population.seeds=2", "--set", "fit.epochs=5"),
    "reproduce s": ("--set", "repeats=2"),
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_the_links_lead_somewhere(page, command):
    text, scope = page.read_text("utf-8"), {"__name__": "example"}
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()
    for language, code in EXAMPLES.findall(text):
        if file := re.match(r"# (\w+\.(toml|py))\n", code):  # a file for later commands
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), scope)
        else:
            assert language == "sh"
            for line in re.findall(r"^jreg (.*)", code, re.MULTILINE):
                assert command(*shlex.split(line, comments=True), *SHORTER.get(line[:11], ()))


def test_the_readme_shows_what_its_example_prints(capsys):
    pattern = r"```python\n(.*?)```.*?```text\n(.*?)```"
    code, shown = re.search(pattern, PAGES[0].read_text("utf-8"), re.DOTALL).groups()
    exec(code, {})
    number = re.compile(r"\d+\.\d{4}")
    found = [list(map(float, number.findall(text))) for text in (capsys.readouterr().out, shown)]
    assert len(found[1]) == 10 and found[0] == pytest.approx(found[1], abs=0.005)
