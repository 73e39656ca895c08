"""The Prefill service: prefills prompts, and holds their KV until decode workers have fetched it."""
