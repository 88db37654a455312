#!/bin/bash
# What was written against the release still works, and each check of that can fail.
set -euo pipefail
export PATH=$PATH:$PWD/target/tools/bin

# Neither Debian nor conda-forge has it. Optimized, it takes several times as long to build, and saves seconds.
install_semver_checks() {
  command -v cargo-semver-checks >/dev/null ||
    CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16 \
      CARGO_PROFILE_RELEASE_DEBUG=0 cargo install --quiet --locked --root target/tools cargo-semver-checks --version 0.51.0
}

install_semver_checks &
installing=$!
trap wait EXIT
tests/release/check.sh paths c command recording rust
wait "$installing"
tests/release/check.sh api
tests/release/breaks.sh
