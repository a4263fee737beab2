"""The docs' Python examples run, their links lead somewhere, and the settings that they name exist."""

import json
import re
from pathlib import Path

import generate
import pytest
from looping import write_rows

from rollwise.config.config import Config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/migrating.md", "docs/python.md"])
def test_the_examples_train(page, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "problems.jsonl")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    for example in examples:
        exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model_folder()), {})
    assert len(list(tmp_path.glob("runs/*/model/model.safetensors"))) == len(examples) > 0


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_settings_exist(page):
    text, keys = page.read_text("utf-8"), {key for key, _ in Config.leaves()}
    links = re.findall(r"\]\((?!http)([^)]+)", text)
    assert [link for link in links if not leads_somewhere(page, link)] == []
    sections = "|".join({key.split(".")[0] for key in keys if "." in key})
    named = {name.replace("-", "_") for name in re.findall(rf"(?:`|--)((?:{sections})\.[a-z][a-z_-]+)", text)}
    assert {name for name in named if not name.endswith((".py", ".json", ".log"))} <= keys


def test_the_reference_is_what_the_source_says():
    stale = [path.name for path, text in generate.pages().items() if path.read_text("utf-8") != text]
    assert stale == [], "run: make docs"


@pytest.mark.parametrize("study", ["digits", "reversal", "checksums", "addition"])
def test_the_tables_of_methods_are_what_the_studies_found(study):
    rows = (ROOT / "docs/choosing.md").read_text("utf-8").splitlines()
    summary = json.loads((ROOT / "studies" / study / "summary.json").read_bytes())
    start = summary["start"]
    expected = [["the start", f"{100 * start['accuracy']:.1f}"]]
    if "pass_at_k" in start:
        expected[0].append(f"{100 * start['pass_at_k']:.0f}")
    for arm in summary["arms"].values():
        cells = [f"{arm['share'] * summary['budget']['amount']:,.0f}", f"{100 * arm['accuracy'][0]:.1f}"]
        if arm["difference"]:
            cells.append("{:+.1f} ({:.1f} to {:.1f})".format(*(100 * value for value in arm["difference"])))
        if "pass_at_k" in arm:
            cells.append(f"{100 * arm['pass_at_k'][0]:.0f}")
        expected.append(cells)
    for cells in expected:
        assert any(all(f"| {cell} |" in row for cell in cells) for row in rows), cells
