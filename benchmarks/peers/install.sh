#!/usr/bin/env bash
# Installs the engines that kvbaton is timed against into the environment given as the argument.
set -euo pipefail

# llama.cpp is compiled here, so that it uses this processor's instruction set.
CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" "$(dirname "$0")/../../scripts/install_vllm_cpu.sh" "$1" \
    --no-binary llama-cpp-python llama-cpp-python==0.3.38 gguf
