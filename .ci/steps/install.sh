#!/bin/bash
# Packages every published crate, and installs and uses stowmem from outside the checkout.
set -euo pipefail
root=$PWD outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
export CARGO_TARGET_DIR=$root/target/install CARGO_PROFILE_DEV_DEBUG=0

mapfile -t published < <(cargo metadata --no-deps --format-version 1 | python3 -c '
import json, sys
for package in json.load(sys.stdin)["packages"]:
    if package["publish"] != []:
        print(package["name"])')
rm -rf "$CARGO_TARGET_DIR/package"
cargo package --quiet --allow-dirty --no-verify "${published[@]/#/--package=}"

# The packages stand in for the registry's copies of each other.
cd "$outside"
patches=()
for name in "${published[@]}"; do
  mkdir "$name"
  tar -xzf "$CARGO_TARGET_DIR/package/$name"-[0-9]*.crate -C "$name" --strip-components=1
  rm "$name/Cargo.lock"
  ls "$name"/{README.md,LICENSE-MIT,LICENSE-APACHE} >/dev/null
  patches+=(--config "patch.crates-io.$name.path='$outside/$name'")
done
if find . -name '*.zst' | grep .; then
  echo "a package holds traces" >&2
  exit 1
fi

# replays ROOT: the command that was installed there works.
replays() {
  printf '%s\n' Thread,Time,Action,Pointer,Size,Stream \
    1,00:00:00.000001,allocate,0x1000,3145728,0x0 1,00:00:00.000002,free,0x1000,3145728,0x0 >log.csv
  "$1/bin/stowmem" replay log.csv >replay.txt
  grep -q '3.00 MiB' replay.txt
}
cargo install --quiet --debug --root from-packages --path stowmem-cli "${patches[@]}"
replays from-packages
for name in stowmem-capi stowmem-testkit; do
  cargo check --quiet --manifest-path "$name/Cargo.toml" "${patches[@]}"
done

# A repository of the working tree, so that what is not yet committed is checked too.
git init --quiet repository
(cd "$root" && git ls-files -z --cached --others --exclude-standard | tar -c --null -T - --ignore-failed-read) | tar -x -C repository
git -C repository add --all
git -C repository -c user.name=ci -c user.email=ci@localhost commit --quiet --message snapshot
cargo install --quiet --debug --root from-git --git "file://$outside/repository" stowmem-cli
replays from-git

cargo new --quiet --vcs none first-example
cd first-example
cargo add --quiet stowmem --git "file://$outside/repository"
awk '/^```/ && inside { exit } inside { print } /^```rust/ { inside = 1 }' "$root/README.md" >example.rs
grep -q stowmem example.rs
if grep -q 'fn main' example.rs; then
  cp example.rs src/main.rs
else
  { echo 'fn main() -> Result<(), Box<dyn std::error::Error>> {'; grep -v '^# ' example.rs; echo 'Ok(()) }'; } >src/main.rs
fi
cargo run --quiet
