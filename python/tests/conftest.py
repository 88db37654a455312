import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

# A process can install an allocator once, and has one driver. So the tests in `apart/` each run in a
# process that `test_apart.py` starts.
collect_ignore = ["apart"]

# A shell's background jobs start with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def apart(tmp_path):
    """Runs Python source in a process of its own, and gives its standard output."""

    def run(source, **variables):
        done = subprocess.run(
            [sys.executable, *(["-c", source] if isinstance(source, str) else source)],
            env=os.environ | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=1200,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def standin():
    """The variables that put a process on the stand-in driver, which `standin.sh` builds."""
    if not (folder := os.environ.get("STANDIN_DIR")):
        pytest.skip("STANDIN_DIR is not set")
    return {
        "LD_LIBRARY_PATH": folder,
        "LD_PRELOAD": str(Path(folder, "libstandin_runtime.so")),
        "STANDIN_DEVICE_BYTES": str(256 << 20),
    }


@pytest.fixture
def in_child():
    """Calls a function in the child of a fork, and fails if it raises."""

    def run(function):
        if (child := os.fork()) == 0:
            try:
                function()
                os._exit(0)
            finally:
                traceback.print_exc()
                sys.stderr.flush()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    return run
