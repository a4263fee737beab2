"""The example notebook, in a real kernel, and the docs' chat with its result."""

import html
import re
import shutil
from pathlib import Path

import nbclient
import nbformat

ROOT = Path(__file__).parents[1]


def test_the_notebook_trains_shows_its_report_and_chats(model_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "examples/dates", tmp_path / "dates", ignore=shutil.ignore_patterns("runs"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(folder / "first_run.ipynb", as_version=4)
    cells = {cell.id: cell for cell in notebook.cells}
    small = f"{model_folder()!r}, steps=2, prompts=2, eval={{'holdout': 4}}, engine={{'device': 'cpu'}}"
    cells["train"].source = cells["train"].source.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', small)
    assert "steps=2" in cells["train"].source
    nbclient.execute(notebook, cwd=str(folder))

    printed = "".join(output.text for output in cells["train"].outputs if output.get("name") == "stdout")
    assert "step 1 " in printed and "step 2 " in printed
    (report,) = cells["report"].outputs
    page = (folder / "runs/dates/report.html").read_text("utf-8")
    assert page in html.unescape(report.data["text/html"]) and "<script" not in report.data["text/html"]
    assert "'role': 'assistant'" in cells["use"].outputs[-1].data["text/plain"]

    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/using.md").read_text("utf-8"), re.DOTALL)
    questions = iter(["1+1", "2+2", ""])
    names = {"input": lambda _: next(questions)}
    monkeypatch.chdir(folder)
    exec(example, names)
    assert [message["role"] for message in names["messages"]] == ["user", "assistant"] * 2
