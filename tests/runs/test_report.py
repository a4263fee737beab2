import html
import os
import re
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import pytest
from looping import ROWS, never, starts_in_hex, train
from matplotlib.figure import Figure

from rollwise.cli import main
from rollwise.runs.report.charts import Chart, Line
from rollwise.storage.files import Journal

pytestmark = pytest.mark.charts

HOSTILE = "</td></svg><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\">"


@pytest.fixture
def graph_run(model_folder, tmp_path):
    data = [{"prompt": row["prompt"] + HOSTILE, "answer": HOSTILE} for row in ROWS]
    graph = {"schedule": [3, 2, 2], "state": lambda problem, text: len(set(text)) % 2}
    settings = {"method": "graphpo", "graph": graph, "system": HOSTILE, "eval.holdout": 2, "log.samples": 30}
    return train(model_folder(), tmp_path / "run", starts_in_hex, data, steps=2, **settings).folder


@pytest.mark.parametrize("percent", [False, True])
@pytest.mark.parametrize(
    "values", [[0, 0], [1, 1], [-3, 1e6], [0.2221, 0.2224], [1, 1 + 1e-12], [-0.7, -0.2], [1e-9, 2e-9], [0.5]]
)
def test_the_labels_of_an_axis_differ_from_each_other(values, percent):
    figure = Figure()
    axes = figure.add_subplot()
    Chart("", "", [Line("", [1_000_000, 1_000_001][: len(values)], values)], percent).draw(axes)
    figure.draw_without_rendering()
    for labels in (axes.get_xticklabels(), axes.get_yticklabels()):
        texts = [label.get_text() for label in labels]
        assert 2 <= len(set(texts)) == len(texts)
    low, high = axes.get_ylim()
    assert low <= min(values) and max(values) <= high


def test_training_writes_a_page_that_draws_its_graph_and_escapes_its_text(graph_run):
    page = (graph_run / "report.html").read_text("utf-8")
    edges = Journal(graph_run / "graphs.jsonl").read()[-1]["edges"]
    assert page.partition('id="graph"')[2].count("<path ") == len(edges)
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
    assert {"Each reward", "Share cut off", "Gradient norm"} <= plain
    assert titles("repo", starts_in_hex, method="repo") - plain == {"Age of replayed tokens", "Replayed tokens"}
    assert titles("eframe", never, method="eframe") - plain == {"Samples by category"}
    assert main(["report", str(tmp_path)]) == 2 and "neither a run" in capsys.readouterr().err


def test_each_reward_has_a_curve_under_its_own_name(model_folder, tmp_path):
    def odd(completions, **_):
        return [0.5] * len(completions)

    odd.__name__ = "$\\frac{" + HOSTILE + "$"
    page = (train(model_folder(), tmp_path, [starts_in_hex, odd], steps=2).folder / "report.html").read_text("utf-8")
    chart = page.partition("Each reward")[2].partition("</figure>")[0]
    assert "starts_in_hex" in chart and odd.__name__ in html.unescape(chart) and HOSTILE not in page
    assert set(re.findall('data-line="(.)"', chart)) == {"0", "1"}


@pytest.mark.parametrize(("share", "said"), [(0.75, ["25.0%"]), (1.5, []), (None, [])])
def test_the_share_that_merging_saved_is_shown_where_it_is_known(share, said, tmp_path, monkeypatch):
    monkeypatch.setattr(Chart, "svg", lambda _: "")
    run = shutil.copytree(Path(__file__).parents[1] / "stored/format-2/auto", tmp_path / "run")
    metrics = Journal(run / "metrics.jsonl")
    if share:
        metrics.replace(row | {"tokens/decoded": share * row.get("tokens/generated", 0)} for row in metrics.read())
    assert main(["report", str(run)]) == 0
    assert re.findall(r"That saved (\S+)", (run / "report.html").read_text("utf-8")) == said


def test_a_long_run_is_reported_in_little_memory_and_from_its_last_graphs(graph_run):
    metrics, samples, graphs = (Journal(graph_run / f"{name}.jsonl") for name in ("metrics", "samples", "graphs"))
    step, sample = metrics.read()[1], samples.read()[0]
    metrics.append(step | {"step": number} for number in range(3, 5_000))
    samples.append(sample | {"step": number} for number in range(3, 5_000))
    graphs.path.write_bytes(b"a line that is never read\n" + graphs.path.read_bytes() * 60)
    tracemalloc.start()
    try:
        assert main(["report", str(graph_run)]) == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < metrics.path.stat().st_size  # the parsed lines would take several times that
    steps = re.findall(r"<tr data-verdict.*?<td>(\d+)</td>", (graph_run / "report.html").read_text("utf-8"))
    assert 200 <= len(steps) <= 400 and int(steps[-1]) > 4_900


@pytest.mark.skipif(not (shutil.which("chromium") or os.environ.get("CI")), reason="needs chromium on the PATH")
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
