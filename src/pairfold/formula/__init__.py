"""Formulas as graphs of vector-valued nodes. Importing this package registers every operation."""

from . import arithmetic, calculus, complex, functions, linalg, vectors

__all__ = ["arithmetic", "calculus", "complex", "functions", "linalg", "vectors"]
