"""A stand-in until its importers have switched to rollwise.backends.base."""

from typing import Any

Policy = Any
