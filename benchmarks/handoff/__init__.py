"""What a hand-off costs workers on GPUs, with the real workers and vLLM's scheduler around a stand-in device."""
