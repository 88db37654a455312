#!/bin/bash
# The server and the sort, which check their own results: on the host, and on the stand-in driver.
set -euo pipefail
for example in server sort; do
  cargo run --example "$example"
  cargo run -p stowmem-standin -- "target/debug/examples/$example" --cuda
done
