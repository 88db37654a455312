import os
import subprocess
import sys

import pytest



@pytest.fixture
def apart(tmp_path):
    """Runs Python source in a process of its own, and gives its standard output."""

    def run(source, status=0, **variables):
        done = subprocess.run(
            [sys.executable, "-c", source],
            env=os.environ | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def in_child():
    """Calls a function in the child of a fork, and fails if it raises."""

    def run(function):
        if (child := os.fork()) == 0:
            try:
                function()
                os._exit(0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                sys.stderr.flush()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    return run
