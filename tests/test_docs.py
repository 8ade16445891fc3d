"""Runs the Python samples in the README and docs/, and keeps their pictures and links current.

The samples of a page run in order and share their names. One that starts with "# Needs a GPU" runs
only in the gpu-marked test. A block marked `output` holds exactly what the sample before it prints.
"""

import re
import runpy
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from markdown_it import MarkdownIt

from maint.draw_pictures import FOLDER, pictures
from maint.tables import current_pages
from tests.macros.places import GPU, HOPPER, SM120, place_of
from tests.oracles.rules import values_of
from tl_blockscaled.testing import Place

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


@pytest.fixture
def run_samples(tmp_path, monkeypatch, capsys):
    """Runs some samples of a page, checks what they print, and gives the names that they leave."""
    monkeypatch.chdir(tmp_path)

    def run(page, samples):
        names = {}
        for sample in samples:
            # TileLang reads a kernel's source from its file. The blank lines keep the page's line numbers.
            file = tmp_path / f"{Path(page).name}.{sample.line}.py"
            file.write_text("\n" * sample.line + sample.code, encoding="utf-8")
            names = runpy.run_path(str(file), names, run_name="__main__")
            printed = capsys.readouterr().out
            if sample.output is not None:
                assert printed == sample.output, f"{page}, line {sample.line}"
        return names

    return run


@pytest.mark.parametrize(("page", "samples"), list(runs()))
def test_the_samples_run(page, samples, run_samples):
    run_samples(page, samples)


@pytest.mark.parametrize("emulate", [SM120, HOPPER, GPU])
def test_the_readmes_call_and_kernel_are_right(emulate, run_samples, monkeypatch):
    place = place_of(emulate)
    monkeypatch.setattr(Place, "here", lambda: place)
    names = run_samples("README.md", samples_of("README.md"))
    assert place.arch in names["tile"].atom.archs
    x, y = (names[name].cpu().double().numpy() for name in "xy")
    w, a, b, c = (values_of(names[name].cpu()) for name in "wabc")
    np.testing.assert_allclose(y, x @ w.T, rtol=2**-8, atol=1e-4)

    sums = a @ b.T
    silu = sums / (1 + np.exp(-sums))
    # e4m3 keeps four bits of a value, down to about 2^-14 of its block's largest. That is below 128 here.
    np.testing.assert_allclose(c, silu, rtol=2**-4, atol=2**-11)


def inline_tokens_of(page):
    return [child for token in tokens_of(page) for child in token.children or ()]


def links_of(page):
    """Gives the file and the anchor of each link that stays within the project."""
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in inline_tokens_of(page))
    links = (link for link in map(urlsplit, filter(None, targets)) if not link.scheme)
    file = ROOT / page
    return [((file.parent / (unquote(link.path) or file.name)).resolve(), link.fragment) for link in links]


@cache
def anchors_of(file):
    """Spells the headings as GitHub does."""
    titles = (title.content for opening, title in pairwise(tokens_of(file)) if opening.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    links = links_of(page)
    assert [file for file, _ in links if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links if anchor and anchor not in anchors_of(file)] == []


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links_of("README.md")}
    assert [page for page in PAGES if (ROOT / page).resolve() not in linked] == []


def test_the_files_that_the_manual_names_exist():
    """A name may start at the project's root, at the package, or among the GEMMs."""
    starts = ROOT, ROOT / "tl_blockscaled", ROOT / "tl_blockscaled/kernels/gemm"
    spans = {
        token.content for page in PAGES for token in inline_tokens_of(page) if token.type == "code_inline"
    }
    paths = {span for span in spans if re.fullmatch(r"(\w+/)+(\w+\.py)?|maint/\w+", span)}
    modules = {name for span in spans for name in re.findall(r"-m (maint(?:\.\w+)+)", span)}
    assert paths
    assert [path for path in paths if not any((start / path).exists() for start in starts)] == []
    assert [name for name in modules if find_spec(name) is None] == []


def test_the_pictures_are_current():
    drawn = {name: picture.svg for name, picture in pictures().items()}
    kept = {file.name: file.read_text(encoding="utf-8") for file in FOLDER.glob("*.svg")}
    stale = sorted(name for name in drawn | kept if drawn.get(name) != kept.get(name))
    assert not stale, "redraw them with: maint/run python -m maint.draw_pictures"


def test_the_generated_tables_and_the_api_page_are_current():
    for page, text in current_pages().items():
        assert page.read_text(encoding="utf-8") == text, "run: maint/run python -m maint.tables"
