"""The built-in engine on a GPU: paged attention, CUDA graphs for decode, and sampling on the device."""
