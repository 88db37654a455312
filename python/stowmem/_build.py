"""Compiles a C++ plug-in against the user's copy of a framework, once."""

import ctypes
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from . import _native
from .errors import InstallError

_SOURCES = Path(__file__).with_name("cpp")


def _cache() -> Path:
    if folder := os.environ.get("STOWMEM_CACHE"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stowmem")


def _compile(arguments: Sequence[str], library: Path, framework: str) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise InstallError(
            f"stowmem compiles a small plug-in for {framework}, once, but found no C++ compiler "
            f"named {compiler[0]!r}. Install one, as with `apt-get install g++`, or set CXX."
        )
    partial = library.with_suffix(".partial")
    command = [*compiler, *arguments, "-o", str(partial)]
    done = subprocess.run(command, check=False, capture_output=True, text=True, errors="replace")
    if done.returncode:
        log = library.with_suffix(".log")
        log.write_text(f"{shlex.join(command)}\n{done.stderr}")
        cause = next((line for line in done.stderr.splitlines() if "error" in line), "")
        raise InstallError(
            f"stowmem's plug-in for {framework} did not compile. Set CXX to a compiler for C++20, "
            f"such as g++ 11 or later, or upgrade stowmem. The log is {log}\n{cause}"
        )
    partial.rename(library)


def load(
    source: str,
    framework: str,
    includes: Sequence[Path],
    libraries: Sequence[Path],
    flags: Sequence[str] = (),
) -> ctypes.CDLL:
    """Loads the plug-in of `source`. `framework` is the name and version that it is built for."""
    arguments = [
        *("-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", *flags),
        *(f"-isystem{folder}" for folder in includes),
        *(str(path) for path in (_SOURCES / source, *libraries, _native.__file__)),
    ]
    key = hashlib.sha256(repr((framework, arguments)).encode())
    for path in sorted(_SOURCES.iterdir()):
        key.update(path.read_bytes())
    library = _cache() / f"{Path(source).stem}-{key.hexdigest()[:16]}.so"
    try:
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            # The ranks of a job all come here at once.
            with library.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not library.exists():
                    _compile(arguments, library, framework)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise InstallError(
            f"stowmem can't keep its plug-in for {framework} in {library.parent}: {error}. "
            "Empty that folder, or set STOWMEM_CACHE to another."
        ) from error
