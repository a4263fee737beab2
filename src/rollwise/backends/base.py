"""A policy is a model on a backend."""

from rollwise.models.policy import Policy as Policy
