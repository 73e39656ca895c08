"""Moving KV between workers: an engine's KV memory, the chunk format and the transports."""
