"""Moving KV between workers: the chunk format and the transports."""
