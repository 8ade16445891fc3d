"""Runs the Python samples in the README and docs/, and keeps their pictures and links current.

The samples of a page run in order and share their names. One that starts with "# Needs a GPU" runs
only in the gpu-marked test. A block marked `output` holds exactly what the sample before it prints.
"""

import re
import runpy
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from maint.draw_pictures import FOLDER, pictures
from maint.tables import current_pages

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))]


@dataclass
class Sample:
    line: int
    code: str
    output: str | None = None

    @property
    def needs_gpu(self):
        return self.code.startswith("# Needs a GPU")


def tokens_of(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def samples_of(page):
    samples = []
    for token in tokens_of(page):
        if re.match(r"py(thon3?)?\b", token.info):
            samples.append(Sample(token.map[0] + 1, token.content))
        elif token.info == "output":
            samples[-1].output = token.content
    return samples


def runs():
    for page in PAGES:
        samples = samples_of(page)
        if anywhere := [sample for sample in samples if not sample.needs_gpu]:
            yield pytest.param(page, anywhere, id=page)
        if last := max((count for count, each in enumerate(samples, 1) if each.needs_gpu), default=0):
            yield pytest.param(page, samples[:last], id=f"{page} on a GPU", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "samples"), list(runs()))
def test_the_samples_run(page, samples, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for sample in samples:
        # TileLang reads a kernel's source from its file. The blank lines keep the page's line numbers.
        file = tmp_path / f"{Path(page).name}.{sample.line}.py"
        file.write_text("\n" * sample.line + sample.code, encoding="utf-8")
        names = runpy.run_path(str(file), names, run_name="__main__")
        printed = capsys.readouterr().out
        if sample.output is not None:
            assert printed == sample.output, f"{page}, line {sample.line}"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    links = (urlsplit(child.attrs.get("href") or child.attrs.get("src") or "") for child in inline)
    paths = [unquote(link.path) for link in links if not link.scheme]
    assert [path for path in paths if not ((ROOT / page).parent / path).exists()] == []


def test_the_pictures_are_current():
    drawn = {name: picture.svg for name, picture in pictures().items()}
    kept = {file.name: file.read_text(encoding="utf-8") for file in FOLDER.glob("*.svg")}
    stale = sorted(name for name in drawn | kept if drawn.get(name) != kept.get(name))
    assert not stale, "redraw them with: maint/run python -m maint.draw_pictures"


def test_the_generated_tables_and_the_api_page_are_current():
    for page, text in current_pages().items():
        assert page.read_text(encoding="utf-8") == text, "run: maint/run python -m maint.tables"
