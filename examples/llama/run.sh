#!/bin/bash
# Fetches llama.cpp and SmolLM2 into target/llama, builds the example against an installed stowmem, and runs it.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD example=$PWD/examples/llama work=$PWD/target/llama
mkdir -p "$work"

cmake -S std-adapter/capi -B target/cmake -DCMAKE_INSTALL_LIBDIR=lib -DSTOWMEM_CARGO_TARGET_DIR="$root/target" >/dev/null
CARGO_TERM_QUIET=true cmake --build target/cmake >/dev/null
cmake --install target/cmake --prefix "$work/stowmem" >/dev/null
cd "$work"

[ -x conda/bin/llama-simple ] || micromamba create --quiet --yes -c conda-forge -p "$work/conda" 'llama.cpp=9222=cpu*'
if [ ! -f q8.gguf ]; then
  for file in config.json tokenizer.json model.safetensors; do
    curl -fsSL --retry 3 -o $file "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/$file"
  done
  python3 -m pip install --quiet --no-compile --upgrade --target python gguf safetensors 2>pip.log || { cat pip.log; exit 1; }
  PYTHONPATH=python python3 "$example/convert.py" . f16.gguf
  conda/bin/llama-quantize f16.gguf q8.part Q8_0 >quantize.log 2>&1
  mv q8.part q8.gguf
fi

# shellcheck disable=SC2046
c++ -std=c++17 -O1 -Wall -Wextra -Werror "$example/main.cpp" -o llama -isystem conda/include -Lconda/lib -lllama -lggml-base \
  $(PKG_CONFIG_PATH=stowmem/lib/pkgconfig pkg-config --cflags --libs stowmem) -Wl,-rpath,"$work/conda/lib:$work/stowmem/lib"

./llama compare f16.gguf | tee ours.txt
# One of llama.cpp's own programs, with nothing of ours in it, writes the same.
prompt=$(sed -n 's/.* PROMPT\[\] = "\(.*\)";/\1/p' "$example/main.cpp")
stock=$(OMP_THREAD_LIMIT=1 conda/bin/llama-simple -m f16.gguf -ngl 0 -n 32 "$prompt" 2>simple.log)
[ "$stock" = "$(cat ours.txt)" ]
./llama share 400 f16.gguf q8.gguf
