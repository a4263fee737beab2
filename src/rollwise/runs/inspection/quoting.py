"""Users' and models' text, made short and safe to print."""


def shortened(text: str, longest: int) -> str:
    """The middle goes, since a question or an answer tends to stand at one end."""
    if len(text) <= longest:
        return text
    head = (longest - 1) // 2
    tail = longest - 1 - head
    return f"{text[:head]}…{text[-tail:]}"


def visible(text: str) -> str:
    """On one line, with an escape for each character that a terminal would obey or hide."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def quoted(text: str) -> str:
    """For a place within a sentence."""
    return f'"{visible(shortened(text, 40))}"'
