#!/bin/bash
# Each loom model fails when its guard is taken out of a copy of the source.
set -euo pipefail
export RUSTFLAGS="--cfg loom"
repository=$PWD
copy=$PWD/target/loom-guards
rm -rf "$copy"
mkdir -p "$copy"
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$copy"
cd "$copy"
export CARGO_TARGET_DIR="$repository/target/loom-guards-build"
# The dependencies are the same, so a build of the models saves compiling them again.
[ -d "$CARGO_TARGET_DIR" ] || [ ! -d "$repository/target/loom" ] || cp -a "$repository/target/loom" "$CARGO_TARGET_DIR"

# without MODEL FILE SUBSTITUTION SYMPTOM
without() {
  perl -0pi -e "$3" "$2"
  if cmp -s "$2" "$repository/$2"; then
    echo "the guard of $1 is no longer in $2" >&2
    exit 1
  fi
  cargo test -q -p stowmem-loom --test models --no-run 2> build.log || { cat build.log >&2; exit 1; }
  if cargo test -q -p stowmem-loom --test models -- --nocapture "streams::$1" > model.log 2>&1 ||
    ! grep -q "$4" model.log; then
    cat model.log
    echo "$1 did not report '$4' without its guard" >&2
    exit 1
  fi
  echo "$1 fails without its guard: $(grep -m1 "$4" model.log)"
  cp "$repository/$2" "$2"
}

race="the caller broke a rule"

# An epoch is closed after its event is recorded, in place of before.
without a_handover std-adapter/src/line.rs \
  's/(let covered = self\.advance\(\);)(.*?)(events\.in_flight\.push_back)/$2$1$3/s' "$race"
# A free forgets the other streams that read the buffer.
without a_free_on_another_thread std-adapter/src/uses.rs \
  's/let alone = self\.readers\.get_mut\(\)\.is_empty\(\)/let alone = true/' "$race"
# A cache forgets the work on its blocks.
without a_cache_flush std-adapter/src/cache.rs 's/self\.epoch\.max\(epoch\)/self.epoch.min(epoch)/' "$race"
# A trim doesn't ask whether work has ended.
without a_trim std-adapter/src/lines.rs \
  's/(fn is_finished\(&mut self, mark: Mark\) -> bool \{)/$1 if self.caller.is_none() { return true; }/' "$race"
# A thread isn't marked as inside the handler.
without a_handler std-adapter/src/shortage.rs 's/inside\.replace\(true\)/inside.get()/' "its own request"
# A budget is checked under its locks, and charged under them again.
without racing_requests core/src/budget/cell.rs \
  's/(fn charge\(&self, bytes: u64\) -> Result<\(\), Error> \{)/$1
    if self.lineage().all(|cell| cell.state.with(|state| bytes <= state.headroom())) {
        self.lineage().for_each(|cell| cell.state.with(|state| { state.used += bytes; state.note_peak() }));
        return Ok(());
    }/' "just one fits"
