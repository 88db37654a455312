#!/bin/bash
# Each loom model fails when its guard is taken out of a copy of the source.
set -euo pipefail
export RUSTFLAGS="--cfg loom"
repository=$PWD
. .ci/scratch.sh
enter_copy loom-guards
export CARGO_TARGET_DIR=$PWD/target/loom
# The dependencies are the same, so a build of the models saves compiling them again.
[ -d "$CARGO_TARGET_DIR" ] || [ ! -d "$repository/target/loom" ] || cp -a "$repository/target/loom" "$CARGO_TARGET_DIR"

# without MODEL SUBSTITUTION SYMPTOM. The guard is found by its text, in whichever file it is.
without() {
  local files
  mapfile -t files < <(substitute "$2")
  if [ ${#files[@]} != 1 ]; then
    echo "the guard of $1 must match once, but has ${#files[@]} matches: ${files[*]}" >&2
    exit 1
  fi
  cargo test -q -p stowmem-loom --test models --no-run 2> build.log || { cat build.log >&2; exit 1; }
  must_fail "$3" cargo test -q -p stowmem-loom --test models -- --nocapture "::$1" |
    sed "s/^/$1 /"
  cp "$repository/${files[0]}" "${files[0]}"
}

race="the caller broke a rule"

# An epoch is closed after its event is recorded, in place of before.
without a_handover \
  's/(let covered = self\.advance\(\);)(.*?)(events\.in_flight\.push_back)/$2$1$3/s' "$race"
# A free forgets the other streams that read the buffer.
without a_free_on_another_thread \
  's/let alone = self\.readers\.get_mut\(\)\.is_empty\(\)/let alone = true/' "$race"
# A cache forgets the work on its blocks.
without a_cache_flush 's/self\.epoch\.max\(epoch\)/self.epoch.min(epoch)/' "$race"
# A trim doesn't ask whether work has ended.
without a_trim \
  's/(fn is_finished\(&mut self, mark: Mark\) -> bool \{)(?=[^}]*\.caller\b)/$1 if self.round.caller.is_none() { return true; }/' \
  "$race"
# A shortage is reported while another thread is in the backend.
without memory_that_a_trim 's/Turn::Alone => self\.holders == own/Turn::Alone => true/' "only set aside"
# A thread isn't marked as inside the handler.
without a_handler 's/(IN_HANDLER\.with\(\|inside\| inside)\.replace\(true\)/$1.get()/' "its own request"
# A budget is checked under its locks, and charged under them again.
without racing_requests \
  's/(fn charge\(&self, bytes: u64\) -> Result<\(\), Error> \{)/$1
    if self.lineage().all(|cell| cell.state.with(|state| bytes <= state.headroom())) {
        self.lineage().for_each(|cell| cell.state.with(|state| { state.used += bytes; state.note_peak() }));
        return Ok(());
    }/' "just one fits"
