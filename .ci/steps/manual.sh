#!/bin/bash
# Compiles each C and C++ block of the manual as a file of its own. The Rust blocks are tests/consumers/manual's.
set -euo pipefail
root=$PWD blocks=$(mktemp -d)
trap 'rm -rf "$blocks"' EXIT

awk -v dir="$blocks" '
  /^ *```/ && file { close(file); file = ""; next }
  file { print > file }
  /^ *```(c|cpp|c\+\+)$/ {
    file = dir "/" ++count (/```c$/ ? ".c" : ".cpp")
    printf "#line %d \"%s\"\n", FNR + 1, FILENAME > file
  }' README.md docs/*.md

mkdir -p target/peers
cd target/peers
. "$root/tests/peers/wheels.sh"
. "$root/tests/consumers/c/vulkan-headers.sh"
checked=(-fsyntax-only -Wall -Wextra -Werror -isystem "$vulkan_headers" -I"$root/std-adapter/capi/include")
"${CC:-gcc}" -std=c99 -pedantic "${checked[@]}" "$blocks"/*.c
# shellcheck disable=SC2086
find "$blocks" -name '*.cpp' -print0 | xargs -0r "${CXX:-g++}" -std=c++17 "${checked[@]}" $cuda $rmm
