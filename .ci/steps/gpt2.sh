#!/bin/bash
# GPT-2 gives the reference's tokens at every budget, within its bounds on memory and reads.
set -euo pipefail

if ! command -v curl >/dev/null || ! command -v python3 >/dev/null; then
    apt-get update -q && apt-get install -qy curl python3
fi

model=target/gpt2
mkdir -p "$model"
for file in config.json tokenizer.json model.safetensors; do
    if [ ! -f "$model/$file" ]; then
        curl -fsSL --retry 3 -o "$model/$file.part" \
            "https://huggingface.co/openai-community/gpt2/resolve/main/$file"
        mv "$model/$file.part" "$model/$file"
    fi
done

cargo build --release -p stowmem-gpt2 --example gpt2
python3 examples/gpt2/check.py "${CARGO_TARGET_DIR:-target}/release/examples/gpt2" "$model"
