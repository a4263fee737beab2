"""The README's plot, from a study's summary.

python studies/plot.py studies/countdown/summary.json grpo auto repo-recency eframe graphpo > docs/countdown.svg
"""

import json
import sys
from pathlib import Path

from rollwise.report.charts import Chart, short
from rollwise.study.report import curve_line

COLOURS = ["#444444", "#d1495b", "#00798c", "#c98a00", "#6a4c93", "#3a7d44"]


def draw(summary, arms):
    lines = [curve_line(arm, **summary["arms"][arm]["curves"]["tokens"]) for arm in arms]
    chart = Chart("", "", lines)
    x, y = chart.x, chart.y
    yield '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 600 256" font-family="sans-serif" font-size="11">'
    yield '<rect width="600" height="256" fill="white"/>'
    for tick in y.ticks:
        yield f'<path d="M{x.start},{y(tick)} H{x.end}" stroke="#e4e4e4"/>'
        yield f'<text x="{x.start - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:.0%}</text>'
    for tick in x.ticks:
        yield f'<text x="{x(tick)}" y="231" text-anchor="middle">{short(tick)}</text>'
    yield '<text x="255" y="249" text-anchor="middle">test accuracy by generated tokens, with 95% bands</text>'
    for index, (line, colour) in enumerate(zip(lines, COLOURS, strict=False)):
        band = f"{chart.points(line.x, line.band[0])} {chart.points(line.x[::-1], line.band[1][::-1])}"
        yield f'<polygon points="{band}" fill="{colour}" opacity="0.12"/>'
        yield f'<polyline points="{chart.points(line.x, line.y)}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield f'<text x="474" y="{30 + 18 * index}" fill="{colour}" font-weight="bold">{line.name}</text>'
    yield "</svg>"


if __name__ == "__main__":
    print(*draw(json.loads(Path(sys.argv[1]).read_bytes()), sys.argv[2:]), sep="\n")
