"""Reinforcement learning with verifiable rewards, on an engine where every rollout is a tree."""
