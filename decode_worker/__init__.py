"""The Decode service: fetches KV from prefill workers, and streams tokens to routers."""
