"""Runs NumPy's own tests with and without stowmem, and fails unless each ends the same way.

numpy_suite.py [PYTEST ARGUMENT]...   (by default all but the slow tests and those that compile)
"""

import collections
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

PARTS = ["_core", "fft", "lib", "linalg", "ma", "matrixlib", "polynomial", "random"]
# These ask which allocator NumPy has, or compile extensions.
LEFT_OUT = "not (test_mem_policy or test_cython or test_limited_api or test_extending)"

RUN = """
import sys, pytest, stowmem
device = stowmem.Device("host")
if sys.argv.pop(1) == "stowmem":
    stowmem.numpy.use(device)
pytest.main(sys.argv[1:])
print(device.stats().allocations, "allocations went to stowmem")
"""


def outcomes(allocator: str, arguments: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        pytest = ["-q", "--tb=no", "--disable-warnings", "--junitxml=results.xml", *arguments]
        output = subprocess.check_output(
            [sys.executable, "-c", RUN, allocator, *pytest], cwd=folder
        )
        print(f"{allocator}:", *output.decode().splitlines()[-2:], sep="\n  ")
        cases = ElementTree.parse(Path(folder, "results.xml")).iter("testcase")
    # Some names hold an address, so a test goes by its function and its place.
    return {
        f"{place} {case.get('classname')}.{case.get('name', '').partition('[')[0]}": next(
            (it.tag for it in case if it.tag in ("failure", "error", "skipped")), "passed"
        )
        for place, case in enumerate(cases)
    }


def main() -> None:
    packages = [f"numpy.{part}" for part in PARTS]
    arguments = sys.argv[1:] or ["-m", "not slow", "-k", LEFT_OUT, "--pyargs", *packages]
    with ThreadPoolExecutor() as threads:
        stock, ours = threads.map(outcomes, ["stock", "stowmem"], [arguments] * 2)
    print("On stowmem:", dict(collections.Counter(ours.values())))
    differences = sorted(stock.items() ^ ours.items())
    if differences or "passed" not in ours.values():
        sys.exit(f"these ended differently: {differences}")


if __name__ == "__main__":
    main()
