"""Formulas as graphs of vector-valued nodes. Importing this package registers every operation."""

from . import arithmetic, calculus, complex, functions, kernels, linalg, recurrences, tables, vectors

__all__ = ["arithmetic", "calculus", "complex", "functions", "kernels", "linalg", "recurrences", "tables", "vectors"]
