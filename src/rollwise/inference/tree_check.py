"""A stand-in until its importer has switched to `as_stock`."""

from rollwise.backends.base import Policy

attend_by = Policy.attend_by
