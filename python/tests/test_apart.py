from pathlib import Path

import pytest

APART = Path(__file__).with_name("apart")


def pytest_on(name):
    return ["-m", "pytest", "-q", "-p", "no:cacheprovider", str(APART / name)]


def test_torch_on_the_cpu(apart):
    apart(pytest_on("torch_cpu.py"))


@pytest.mark.parametrize("name", ["gpu.py", "torch_cuda.py"])
def test_on_the_standin_driver(apart, standin, name):
    # A broken rule of CUDA's ends the process, and its message must not be captured.
    apart([*pytest_on(name), "--capture=no"], **standin)
