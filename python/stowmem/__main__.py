"""The `stowmem` command."""

import signal
import sys

from ._native import run_command


def main() -> None:
    # Python's own handler would act only once the command had finished.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(run_command(["stowmem", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
