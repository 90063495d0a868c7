"""Every `python` block, and every `ruqlm` line of an `sh` block, runs as the manual gives it."""

import io
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ruqlm_hf.data.stories import sample_stories
from ruqlm_hf.training import preparation, sweep
from tests.hub_standin import hub  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.slow] * (p.name != "README.md")) for p in PAGES if blocks(p)],
)
@pytest.mark.usefixtures("hub")
def test_the_examples_run(page, trained, cli, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path / "runs/demo")
    (tmp_path / "stories.txt").write_text("\n<|endoftext|>\n".join(sample_stories(60)), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    plan = preparation.make_plan  # the examples' real budgets would take an hour
    monkeypatch.setattr(preparation, "make_plan", lambda *args: replace(plan(*args), steps=3, batch_size=1))
    monkeypatch.setattr(sweep, "_SAMPLES", 2)
    names = {"__name__": "example"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("ruqlm "):
                done = cli(*shlex.split(line, comments=True)[1:])
                assert done.code == 0, f"{line}\n{done.err}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
