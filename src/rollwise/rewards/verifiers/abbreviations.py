"""Full stops that end no sentence, as in `Nov. 3, 1903` and `John F. Kennedy`."""

import re
from collections.abc import Sequence
from itertools import pairwise

_STOP = re.compile(r"(?<!\w)(\w++)\.++(?= ++\W?(\w+))")
_BEFORE_A_NUMBER = re.compile(
    "jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec|nos?|nr|vol|op|ch|fig|pp?|approx|ca?|rs", re.IGNORECASE
)
_ALSO_AN_ANSWER = re.compile("[Nn]o|NO|C|CA|P|fig|Jan")
_AFTER_MARKER = re.compile(r"""(?:\A|\bis|\bbe|[:=])[\s*"]*\Z""")
_SENTENCE_FROM_NUMBER = re.compile(r" ++\W?\d[\w.,/%]*+ (?:[a-z]{2}|[-+*/x=<>] )")
_BEFORE_A_NAME = re.compile("[A-Z][a-z]?|Mrs|Prof|Rev|Gen|Col|Capt|Sgt|Gov|Sen|Rep|Ste|vs?")
_OPENS_A_SENTENCE = re.compile(
    "I|He|She|It|Its|We|They|His|Her|Their|The|This|That|These|Those|There|Here|In|As|So|To|For|But|However|Let|Note"
    "|Because|Since|Then|Thus|Hence|Therefore|Both|If|When|You"
)


def without_abbreviations_before_numbers(text: str) -> str:
    """`approx. 19` and `Rs. 19` as `19`."""
    return _STOP.sub(lambda stop: "" if _precedes_number(stop) else stop[0], text)


def without_inner_stops(text: str, golds: Sequence[str]) -> str:
    """No list holds all abbreviations, so two words that are neighbours in a gold are never parted either."""
    neighbours = {pair for gold in golds for pair in pairwise(re.findall(r"\w+", gold.lower()))}

    def replacement(stop: re.Match[str]) -> str:
        before, after = stop.groups()
        in_gold = (before.lower(), after.lower()) in neighbours
        return before if in_gold or _precedes_number(stop) or _precedes_name(before, after) else stop[0]

    return _STOP.sub(replacement, text)


def _precedes_number(stop: re.Match[str]) -> bool:
    word, after = stop.groups()
    return after[0].isdigit() and bool(_BEFORE_A_NUMBER.fullmatch(word)) and not _is_whole_answer(stop)


def _is_whole_answer(stop: re.Match[str]) -> bool:
    """As in `The answer is no. 3 of them fail.`, and unlike `The answer is No. 3.`"""
    if not (_ALSO_AN_ANSWER.fullmatch(stop[1]) and _SENTENCE_FROM_NUMBER.match(stop.string, stop.end())):
        return False
    return bool(_AFTER_MARKER.search(stop.string, max(0, stop.start() - 10), stop.start()))


def _precedes_name(word: str, after: str) -> bool:
    is_title_or_initial = word not in ("No", "Jr", "Sr", "Co") and _BEFORE_A_NAME.fullmatch(word)
    return bool(is_title_or_initial) and not after[0].isdigit() and not _OPENS_A_SENTENCE.fullmatch(after)
