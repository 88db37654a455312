#!/bin/bash
# llama.cpp writes its stock text on stowmem's memory: one model alone, and two that take turns under one limit.
set -euo pipefail
command -v cmake >/dev/null && command -v pkg-config >/dev/null && command -v curl >/dev/null ||
  { apt-get update -qq && apt-get install -y -qq cmake pkg-config curl g++; }
examples/llama/run.sh
