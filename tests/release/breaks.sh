#!/bin/bash
# Each check of check.sh fails on a copy of this tree in which its promise is broken.
set -euo pipefail
cd "$(dirname "$0")/../.."
. .ci/scratch.sh
checked=$PWD/target/release-check
enter_copy release-breaks
# The dependencies are the same, so a run of the checks saves compiling them again.
[ -d target/release-check ] || [ ! -d "$checked" ] || cp -a "$checked" target

# notices CHECK SYMPTOM
notices() {
  must_fail "$2" tests/release/check.sh "$1"
}

# All the breaks come first, so that the copy is built once.
rm std-adapter/capi/include/stowmem.h
break_with 's/(const STOWMEM_OVER_LIMIT: \w+) = 3/$1 = 333/'
break_with 's/\bstamps_checked\b/stamps_read/'
break_with 's/"restore"/"reload"/'
break_with 's/\bspill_to_host\b/spill_into_host/'

notices paths "stowmem.h has gone"
notices c "not so: .*STOWMEM_OVER_LIMIT\|not so: .*== (3)"
notices command "lost the key stamps_checked"
notices recording "did not open whole"
notices rust "no method named .spill_to_host"
notices api "DeviceBuilder::spill_to_host"
