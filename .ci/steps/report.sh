#!/bin/bash
# Reads files that a real PyTorch writes, and opens the HTML report in headless Chromium.
# Screenshots and those files go to target/browser/out.
set -euo pipefail

work=$PWD/target/browser

install_browser() {
    if ! command -v chromium >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium >/dev/null
    fi
    mkdir -p "$work/out"
    cp cli/tests/browser/package.json "$work"
    npm install --prefix "$work" --no-audit --no-fund --silent
}

install_pytorch() {
    [ -x "$work/pytorch/bin/python" ] ||
        micromamba create -q -y -p "$work/pytorch" -c conda-forge python=3.12 pytorch-cpu=2.13 >/dev/null
}

{ install_browser; install_pytorch; } &
installing=$!
cargo build --release -p stowmem-cli
wait "$installing"

"$work/pytorch/bin/python" cli/tests/pytorch/files.py target/release/stowmem "$work/out/pytorch"
STOWMEM=$PWD/target/release/stowmem CHROMIUM=$(command -v chromium) OUT=$work/out \
    NODE_PATH=$work/node_modules node --test cli/tests/browser/report.test.js
