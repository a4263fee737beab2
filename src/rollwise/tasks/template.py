"""Prompt templates over columns, such as `{context} {question}`.

`str.format` will not do: instructions are full of LaTeX, and `\\boxed{answer}` must not give away the gold.
"""

import re
from collections.abc import Mapping

_PART = re.compile(
    r"""(?P<newline>\\n(?![a-z]))       # as a shell passes it on; but not \neq or \nu
      | \\[a-zA-Z]+(?:\{[^{}]*\})+      # a LaTeX command and its arguments
      | \{\{\ *(?P<jinja>[^\W\d][\w.-]*)\ *\}\}
      | \{(?P<field>[^\W\d][\w .-]*)\}
      | (?P<braces>\{\{\}\})            # as str.format would need them""",
    re.VERBOSE,
)


def template_fields(template: str) -> list[str]:
    return [name for part in _PART.finditer(template) if (name := part["field"] or part["jinja"])]


def fill_template(template: str, values: Mapping[str, str]) -> str:
    def fill(part: re.Match[str]) -> str:
        if name := part["field"] or part["jinja"]:
            return values[name]
        return "\n" if part["newline"] else "{}" if part["braces"] else part[0]

    return _PART.sub(fill, template)
