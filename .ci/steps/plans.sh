#!/bin/bash
# The planners' benchmark still runs, and every peer gives a plan that passes the checker.
set -euo pipefail
tools=target/planners
[ -x $tools/bin/vela ] || { python3 -m venv $tools && $tools/bin/pip install --quiet omnimalloc==1.0.0 ethos-u-vela==5.2.0; }
cargo build --quiet -p stowmem-cli
table=$($tools/bin/python tests/bench/plans.py --command target/debug/stowmem tests/firmware/network.csv)
echo "$table"
[[ $table == *"| network.csv | 7 | 1.0000,"* && $table != *"no plan"* ]]
