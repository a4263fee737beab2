import html
import os
import re
import shutil
import subprocess

import pytest
from looping import ROWS, never, starts_in_hex, train

from rollwise.cli import main
from rollwise.report.charts import Axis
from rollwise.runs.files import Journal

HOSTILE = "</td></svg><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\">"


@pytest.fixture
def graph_run(model_folder, tmp_path):
    data = [{"prompt": row["prompt"] + HOSTILE, "answer": HOSTILE} for row in ROWS]
    graph = {"schedule": [3, 2, 2], "state": lambda problem, text: len(set(text)) % 2}
    settings = {"method": "graphpo", "graph": graph, "system": HOSTILE, "eval.holdout": 2, "log.samples": 30}
    return train(model_folder(), tmp_path / "run", starts_in_hex, data, steps=2, **settings).folder


@pytest.mark.parametrize("values", [[0, 0], [1, 1], [-3, 1e6], [0.31, 0.32], [1, 1 + 1e-12], [-0.7, -0.2]])
def test_an_axis_covers_its_values_with_a_few_ticks(values):
    ticks = Axis.around(values, 0, 100).ticks
    assert 2 <= len(ticks) <= 7 and ticks[0] <= values[0] + 1e-9 and ticks[-1] >= values[1] - 1e-9


def test_training_writes_a_page_that_draws_its_graph_and_escapes_its_text(graph_run):
    page = (graph_run / "report.html").read_text("utf-8")
    edges = Journal(graph_run / "graphs.jsonl").read()[-1]["edges"]
    assert page.count("<path ") == len(edges)
    assert page.count('class="merged"') == sum(edge["state"] is not None for edge in edges) > 0
    assert HOSTILE in html.unescape(page) and page.count("<script") == 1 and "<img" not in page
    assert "http" not in page.replace("http-equiv", "")


def test_a_page_has_the_charts_of_its_own_method(model_folder, tmp_path, capsys):
    def titles(name, reward, **settings):
        folder = train(model_folder(), tmp_path / name, reward, ROWS[:4], steps=3, **settings).folder
        (folder / "report.html").unlink()
        assert main(["report", str(folder)]) == 0
        return set(re.findall("<figcaption><b>(.*)</b>", (folder / "report.html").read_text("utf-8")))

    plain = titles("grpo", never)
    assert titles("repo", starts_in_hex, method="repo") - plain == {"Age of replayed tokens", "Replayed tokens"}
    assert titles("eframe", never, method="eframe") - plain == {"Samples by category"}
    assert main(["report", str(tmp_path)]) == 2 and "neither a run" in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_in_a_browser_the_filter_works_and_no_foreign_script_runs(graph_run, tmp_path):
    user = """<script>
    verdict.value = "right"; verdict.dispatchEvent(new Event("change"));
    document.body.dataset.shown = [...document.querySelectorAll("[data-verdict]")].filter(r => r.offsetHeight).length;
    </script>"""
    (tmp_path / "used.html").write_text((graph_run / "report.html").read_text("utf-8") + user, "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile", (tmp_path / "used.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    right = sum(row["correct"] for row in Journal(graph_run / "samples.jsonl").read())
    assert 0 < right < 60 and f'data-shown="{right}"' in page and "<title>graphpo on" in page
