"""The peak memory of a Gaussian product on 300,000 points, beyond the import, the inputs and the output. Linux only.

python -m benchmarks.memory
"""

import sys
from pathlib import Path

import pairfold.numpy

from .scaling import check, gauss3, inputs

POINTS, MB = 300_000, 1 << 20


def status(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def main():
    arrays = inputs(POINTS)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of making the inputs
    before = status("VmRSS")
    result = gauss3(pairfold.numpy, *arrays)
    extra, limit = status("VmHWM") - before - result.nbytes, 3 * sum(x.nbytes for x in arrays) + 64 * MB
    check(result, *arrays)
    print(f"M = N = {POINTS:,}: {extra / MB:.0f} MB, compiling included (target: under {limit / MB:.0f} MB)")


if __name__ == "__main__":
    main() if sys.platform == "linux" else print("this benchmark reads /proc, so it needs Linux")
