"""Placeholders that `python -m pairfold run` puts on PYTHONPATH, so that child processes find them before KeOps."""
