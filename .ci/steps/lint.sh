#!/bin/bash
# Formatting, lints and documentation. Crates outside the workspace are linted by their own steps.
set -euo pipefail

cargo clippy --version >/dev/null 2>&1 || rustup component add clippy rustfmt
cargo fmt --all --check
cargo clippy --quiet --locked --workspace --all-targets --all-features -- -D warnings
cargo clippy --quiet --locked -p stowmem-core --no-default-features -- -D warnings
cargo clippy --quiet --locked -p stowmem --no-default-features -- -D warnings
RUSTDOCFLAGS="-D warnings" cargo doc --quiet --locked --workspace --all-features --no-deps

tools=target/python-lint
[ -x $tools/bin/mypy ] || { python3 -m venv $tools && $tools/bin/pip install --quiet ruff mypy; }
git ls-files -z '*.py' '*.pyi' | xargs -0 $tools/bin/ruff check
# Each folder holds scripts that import one another. PyTorch itself is not installed.
git ls-files '*.py' ':!python/tests' | xargs dirname | sort -u | xargs -n1 $tools/bin/mypy --strict --ignore-missing-imports

[ -x target/actionlint/bin/actionlint ] || micromamba create -q -y -p "$PWD/target/actionlint" -c conda-forge --no-deps actionlint
target/actionlint/bin/actionlint
