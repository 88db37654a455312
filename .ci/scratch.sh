# shellcheck shell=bash
# For steps that break a copy of the source on purpose, to show that a check can fail.

# enter_copy NAME: copies the working tree to target/NAME, and goes there. The copy's own target/ is kept between runs.
enter_copy() {
  local copy=$PWD/target/$1
  mkdir -p "$copy/target"
  find "$copy" -mindepth 1 -maxdepth 1 ! -name target -exec rm -rf {} +
  git ls-files -z --cached --others --exclude-standard | tar -c --null -T - --ignore-failed-read | tar -x --touch -C "$copy"
  cd "$copy" || exit
}

# substitute 's/PATTERN/REPLACEMENT/FLAGS': applies it, in Perl's syntax, to every match in every crate's src
# folder, but for those of tests. Prints the file's name once for each match.
substitute() {
  find . \( -name target -o -name tests \) -prune -o -path '*/src/*.rs' -print0 | xargs -0 perl -e '
    undef $/;
    for my $path (@ARGV) {
      open my $file, "<", $path or die "$path: $!";
      $_ = <$file>;
      my $matches = '"$1"'g or next;
      open $file, ">", $path or die "$path: $!";
      print $file $_;
      print "$path\n" x $matches;
    }'
}

# break_with SUBSTITUTION: as `substitute`, but it is an error to match nothing.
break_with() {
  [ -n "$(substitute "$1")" ] || { echo "nothing in the source matches $1" >&2 && exit 1; }
}

# must_fail SYMPTOM COMMAND...: the command fails, and prints a line that matches SYMPTOM.
must_fail() {
  if "${@:2}" >failure.log 2>&1 || ! grep -q "$1" failure.log; then
    cat failure.log
    echo "'${*:2}' did not fail with '$1' on the broken copy" >&2
    exit 1
  fi
  echo "fails when broken: $(grep -m1 "$1" failure.log | cut -c1-160)"
}
