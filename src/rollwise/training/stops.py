"""A callback's stop is part of the run: resuming with the same callbacks and length takes no further step."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any


def stop_holds(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Both are a run's settings under their dotted keys."""
    is_as_long = all(then[key] == now[key] for key in now if key == "steps" or key.startswith("stop."))
    earlier, present = ({PurePath(name).name for name in settings["callbacks"]} for settings in (then, now))
    return is_as_long and bool(earlier) and earlier <= present
