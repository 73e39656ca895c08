"""Times the built-in engine against vLLM and llama.cpp on one core: `python -m benchmarks.engine`."""
