#!/bin/bash
# Builds the Python package's wheel from a git URL, and tests it outside the checkout with the real frameworks.
set -euo pipefail
root=$PWD tools=$PWD/target/python/venv scratch=$(mktemp -d)
trap 'wait; rm -rf "$scratch"' EXIT
export PATH=$tools/bin:$PATH CARGO_TARGET_DIR=$root/target/python STOWMEM_CACHE=$scratch/cache STANDIN_DIR=$scratch/standin

[ -x "$tools/bin/uv" ] || { python3 -m venv "$tools" && "$tools/bin/pip" install --quiet uv; }
uv pip install --quiet --python "$tools" --requirements python/tests/requirements.txt &
installing=$!

# The working tree, as a repository of its own.
git init --quiet "$scratch/repository"
git ls-files -z --cached --others --exclude-standard | tar -c --null -T - --ignore-failed-read | tar -x -C "$scratch/repository"
git -C "$scratch/repository" add --all
git -C "$scratch/repository" -c user.name=test -c user.email=test@localhost commit --quiet --message test
MATURIN_PEP517_ARGS="--profile dev" pip wheel --quiet --wheel-dir "$scratch" "git+file://$scratch/repository#subdirectory=python"
(cd python && cargo fmt --check && cargo clippy --quiet -- -D warnings)

wait "$installing"
pip install --quiet --force-reinstall "$scratch"/stowmem-*-abi3-*.whl
python/tests/standin.sh "$STANDIN_DIR"
# The embed step has 2.11.
python/tests/older_torch.sh 2.14.1 2.15.0
cd "$scratch"
# The buffer protocol has a name in Python from 3.12 on.
printf 'stowmem._native.%s\n' __all__ Buffer.__buffer__ Buffer.__release_buffer__ >unchecked
python -m mypy.stubtest --allowlist unchecked --ignore-unused-allowlist --mypy-config-file "$root/python/pyproject.toml" stowmem._native
pytest --quiet -p no:cacheprovider --numprocesses 2 --dist worksteal "$root/python/tests"
