"""The rows in which a spreadsheet sums up the others."""

import re
from collections.abc import Sequence

_LABEL = re.compile(
    r"""(?:(?:grand|overall|sub|row)[ -]?)?
    (?: totals?|totale?s?|totaux|totaal|totalt|sum|count|average|avg|mean|overall
      | summe|(?:gesamt|zwischen)(?:summe|ergebnis)?|ergebnis|somme|sous-total|suma|soma|razem|toplam|итого|всего
      | [合总總小][计計] )
    (?:\ (?:rows?|questions|problems|items|marks|points|score|général|general|geral))?\W*""",
    re.IGNORECASE | re.VERBOSE,
)
_COUNT = r"\d+\ (?:question|problem|row|item|task|exercise|example|answer|record|entrie)s?(?:\ (?:in\ )?(?:total|all))?"
# Only `total` may say what it adds up. `Sum (3, 4)` and `Count vowels` are problems.
_TOTAL_OF = re.compile(
    rf"""(?:(?:grand|overall|sub)[ -]?)?totals?
    (?:\ (?:(?:number|no\.)\ of\ |(?:of|for)\ all\ )?(?:[a-z]+s|amount|sum|count|value|cost|price|weight|time|correct))?
    (?:\ ?\((?:n\ ?=\ ?\d+|(?:\d+\ )?[a-z$€£%][a-z ]*)\))?[\s:=.*]*(?:{_COUNT})?""",
    re.IGNORECASE | re.VERBOSE,
)
_FIGURE = re.compile(
    r"""(?:(?-i:[A-Z]{3})\ |[^\w=]{0,3})\d[\d\W]*(?:e[-+]?\d+)?(?:[^\W\d]+[23]?\.?)?  # with its currency or its unit
    | =\w+\(.*\) | \#[A-Z/0]+[!?]?                                              # a formula, or its error
    | [-\N{EN DASH}\N{EM DASH}]+ | n/?a                                         # in place of a blank""",
    re.IGNORECASE | re.VERBOSE,
)


def is_total(cells: Sequence[str], prompt: str) -> bool:
    """Whether a row has a label such as `Total`, no real prompt, and else nothing but figures and formulas."""
    words = [cell for cell in cells if cell and not (_FIGURE.fullmatch(cell) or _is_count(cell))]
    if len(words) != 1 or not _is_label(words[0]):
        return False
    if prompt in ("", words[0]) or _is_count(prompt):
        return True
    # `Sum` or `Average` may be the topic of a prompt such as `2 + 3`.
    return bool(_TOTAL_OF.fullmatch(words[0]) and re.fullmatch(r"\d+|=.*|\D+", prompt))


def _is_count(cell: str) -> bool:
    return bool(re.fullmatch(_COUNT, cell, re.IGNORECASE))


def _is_label(cell: str) -> bool:
    return bool(_LABEL.fullmatch(cell) or _TOTAL_OF.fullmatch(cell))
