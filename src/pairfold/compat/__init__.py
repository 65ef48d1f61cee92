"""Run programs written for KeOps on pairfold: call `install()` before anything imports `pykeops`."""

from .importer import install

__all__ = ["install"]
