"""Skipping the pairs that cannot matter: sort both sides into boxes, and bound the formula over each box."""

from .choice import clear_cache, run

__all__ = ["clear_cache", "run"]
