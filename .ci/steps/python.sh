#!/bin/bash
# Builds the Python package's wheel, and tests it from outside the checkout.
set -euo pipefail
root=$PWD tools=$PWD/target/python/venv wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT

[ -x "$tools/bin/pytest" ] || { python3 -m venv "$tools" && "$tools/bin/pip" install --quiet maturin pytest; }

cd python
export CARGO_TARGET_DIR=$root/target/python
cargo fmt --check
cargo clippy --quiet --locked -- -D warnings
"$tools/bin/maturin" build --quiet --locked --out "$wheels"
"$tools/bin/pip" install --quiet --force-reinstall "$wheels"/stowmem-*-abi3-*.whl
cd "$wheels"
"$tools/bin/pytest" --quiet -p no:cacheprovider "$root/python/tests"
