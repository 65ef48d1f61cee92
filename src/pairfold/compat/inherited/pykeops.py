"""Importing this as `pykeops` gives pairfold's version of that package."""

from pairfold.compat.importer import replace_module

if not __package__:
    replace_module(__name__)
