"""A reward with partial credit, for the dates of make_data.py."""

import re
from difflib import SequenceMatcher


def same_date(completions, answer, **_):
    return [
        score(completion[-1]["content"].strip(), gold) for completion, gold in zip(completions, answer, strict=True)
    ]


def score(reply, gold):
    """1 for the right date alone. Otherwise up to 0.4 for looking like it, and up to 0.4 for a date in its form."""
    if reply == gold:
        return 1.0
    credit = 0.4 * SequenceMatcher(None, reply, gold).ratio()
    if found := re.search(r"(\d{4})-(\d\d)-(\d\d)", reply):
        credit += 0.1 + 0.1 * sum(part == right for part, right in zip(found.groups(), gold.split("-"), strict=True))
    return credit
