"""The Decode service: takes KV in from prefill workers, and streams tokens to routers."""
