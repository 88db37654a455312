#!/bin/bash
# The adapter's layers point one way: each compiles with only those that lib.rs lists before it.
# That catches a call to a method of a higher layer too, which no import shows.
set -euo pipefail
. .ci/scratch.sh
enter_copy layers
root=std-adapter/src/lib.rs

mapfile -t layers < <(sed -nE 's/^(pub )?mod (\w+);$/\2/p' $root)
if [ ${#layers[@]} -gt 18 ]; then
  echo "the adapter has ${#layers[@]} top-level modules, and may have 18" >&2
  exit 1
fi

# Takes a layer out of the crate, with what is re-exported from it.
remove() {
  perl -0pi -e "s/^(#\[.*\]\n|\/\/\/.*\n)*(mod $1;|pub use $1::[^;]*;)\n//mg" $root
}

for ((top = ${#layers[@]} - 1; top > 0; top--)); do
  remove "${layers[top]}"
  if ! cargo check --quiet -p stowmem 2> check.log; then
    cat check.log >&2
    echo "a layer below '${layers[top]}' uses it" >&2
    exit 1
  fi
done
echo "${#layers[@]} layers, lowest first: ${layers[*]}"

echo 'fn upward(_: &crate::Device) {}' >> "std-adapter/src/${layers[0]}/mod.rs"
must_fail 'cannot find type' cargo check --quiet -p stowmem
