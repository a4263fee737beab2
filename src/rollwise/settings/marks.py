"""What a field says of its setting, as in `Annotated[int, OnResume.FREE]`. A group's mark holds for its settings.

`limits.Limit` and `secrets.MayHoldSecret` are marks too. `Settings.marked` finds them.
"""

import enum


class Names(enum.Enum):
    """The types `Place`, `Data` and `Function` have these. A run stores such a setting with an absolute path."""

    PLACE = "a file, a folder or a name on the Hub"
    FUNCTION = "a built-in, FILE.py:FUNCTION or the function itself"


class OnResume(enum.Enum):
    """Whether a resumed run may have another value. Without this mark it may not."""

    FREE = "it may"
    NOTED = "it may, and says so"
