"""Writes 400 dates in several spellings, which a model is to rewrite as YYYY-MM-DD.

    python examples/dates/make_data.py dates.csv
    rollwise train --model HuggingFaceTB/SmolLM2-135M-Instruct --data dates.csv \\
        --reward examples/dates/reward.py:same_date
"""

import csv
import datetime
import random
import sys
from pathlib import Path

SPELLINGS = {
    "month first": "{0:%B} {0.day}, {0.year}",
    "day first": "{0.day} {0:%B %Y}",
    "short month": "{0:%b} {0.day} {0.year}",
    "weekday": "{0:%A, %B} {0.day}, {0.year}",
    "slashes": "{0:%m/%d/%Y}",
    "dots": "{0:%d.%m.%Y}",
}


def write_dates(path, count=400):
    rng = random.Random(0)
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["prompt", "answer", "spelling"])
        for days in rng.sample(range(80 * 365), count):
            date = datetime.date(1950, 1, 1) + datetime.timedelta(days)
            spelling = rng.choice(list(SPELLINGS))
            written = SPELLINGS[spelling].format(date)
            table.writerow([f"Rewrite this date as YYYY-MM-DD: {written}", date.isoformat(), spelling])


if __name__ == "__main__":
    write_dates(sys.argv[1])
