"""The rows in which a spreadsheet sums up the others."""

import re
from collections.abc import Sequence

_LABEL = re.compile(
    r"""(?:(?:grand|overall|sub|row)[ -]?)?
    (?: totals?|totale?s?|totaux|totaal|totalt|sum|count|average|avg|mean|overall
      | summe|(?:gesamt|zwischen)(?:summe|ergebnis)?|ergebnis|somme|sous-total|suma|soma|razem|toplam|итого|всего
      | [合总總小][计計] )
    (?:\ (?:rows?|questions|problems|items|général|general|geral))?\W*""",
    re.IGNORECASE | re.VERBOSE,
)
_FIGURE = re.compile(r"[^\w=]{0,3}\d[\d\W]*(?:e[-+]?\d+)?|=\w+\(.*\)|#[A-Z/0]+[!?]?", re.IGNORECASE)


def is_total(cells: Sequence[str], prompt: str) -> bool:
    """Whether a row has a label such as `Total` in place of a prompt, and else nothing but figures and formulas."""
    if prompt and not _LABEL.fullmatch(prompt):
        return False
    words = [cell for cell in cells if cell and not _FIGURE.fullmatch(cell)]
    return len(words) == 1 and bool(_LABEL.fullmatch(words[0]))
