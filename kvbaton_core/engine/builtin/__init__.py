"""The built-in engine: Llama-family models on PyTorch, or on compiled kernels on a CPU."""
