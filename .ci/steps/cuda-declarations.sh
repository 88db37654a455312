#!/bin/bash
# The CUDA backend's hand-written declarations agree with cudarc's bindings, and each comparison can fail.
set -euo pipefail
. .ci/scratch.sh
enter_copy cuda-declarations
# The oldest driver that we support has every symbol that we call.
export CUDARC_CUDA_VERSION=12000 RUSTFLAGS="--cfg check_declarations"
backend=(--quiet -p stowmem-cuda --features cudarc)

cargo clippy "${backend[@]}" --tests -- -D warnings
bindings=$(sed -n 's|.* \([^ ]*/src/driver/sys/mod\.rs\).*|\1|p;T;q' target/debug/deps/cudarc-*.d)

compare_types() {
  cargo test "${backend[@]}" --lib driver::
}

compare_constants() {
  find backends/cuda/src -name '*.rs' -print0 | BINDINGS=$bindings xargs -0 perl -0777 -ne '
    BEGIN { local $/; open my $file, "<", $ENV{BINDINGS} or die "cudarc has no $ENV{BINDINGS}"; $bindings = <$file> }
    while (m{((?:^ *///.*\n)*).*\bconst (\w+): [iu]32 = (.*);}mg) {
      my ($comment, $ours, $value) = ($1, $2, $3);
      my ($theirs) = $comment =~ m{\A */// `(CU\w+)`} or die "$ARGV: $ours has no comment that names it as CUDA does\n";
      $bindings =~ /\b$theirs(: u32)? = \Q$value\E[,;]/ or die "$ARGV: $theirs is not $value\n";
    }'
}

# notices COMPARISON SUBSTITUTION SYMPTOM
notices() {
  cp -a backends/cuda/src unbroken
  break_with "$2"
  must_fail "$3" "compare_$1"
  rm -r backends/cuda/src
  mv unbroken backends/cuda/src
}

compare_types
compare_constants
notices types 's/(cuMemUnmap\(address: u64, size: )u64(\);)/$1u64$2 cuMemsetD8 _v2(to: u64, byte: u8, size: u32);/' "cuMemsetD8 takes"
notices types 's/(struct Access \{\s*)(location: Location,)(\s*)(flags: u32,)/$1$4$3$2/' "cuMem.*SetAccess takes"
notices constants 's/(const NOT_READY: u32 = )600/${1}601/' "CUDA_ERROR_NOT_READY is not 601"
notices constants 's/(const RELAXED: u32 = 2;)/$1\nconst NEW: u32 = 7;/' "NEW has no comment"
