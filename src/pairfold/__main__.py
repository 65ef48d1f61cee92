"""usage: python -m pairfold check
       python -m pairfold run script.py [arguments]
       python -m pairfold run -m module [arguments]

check  report versions and hardware, and try each usable back end
run    run a program written for KeOps on pairfold, worker processes included
"""

from __future__ import annotations

import os
import runpy
import sys

from .compat import health, importer


def _run(program: list[str]) -> None:
    importer.install()
    importer.install_in_children()
    if program[0] == "-m":
        sys.argv = program[1:]
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
        return
    sys.argv = program
    if not sys.flags.safe_path:  # as `python script.py` does, look beside the script and not in the current folder
        sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
    runpy.run_path(os.path.abspath(program[0]), run_name="__main__")


def main(arguments: list[str]) -> int:
    """Returns the exit status."""
    match arguments:
        case ["check"]:
            return 0 if health.check() else 1
        case ["-h" | "--help"] | ["run" | "check", "-h" | "--help"]:
            print(__doc__)
        case ["run", "-m", _, *_]:
            _run(arguments[1:])
        case ["run", script, *_] if not script.startswith("-"):
            if not os.path.exists(script):
                print(f"pairfold run: there is no file {script!r}; for a module, use run -m", file=sys.stderr)
                return 2
            _run(arguments[1:])
        case _:
            print(__doc__, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
