#!/bin/bash
# The host backend, its files and a program that spills to them, as Windows programs under Wine.
set -euo pipefail
tests/wine.sh test --quiet -p stowmem-host -p stowmem-examples --test anywhere --test streams
tests/wine.sh run --quiet -p stowmem-examples --example sort
