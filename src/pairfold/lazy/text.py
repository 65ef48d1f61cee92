"""A lazy tensor as text."""

from __future__ import annotations

from .operations import LazyOperations


class LazyText(LazyOperations):
    __slots__ = ()
