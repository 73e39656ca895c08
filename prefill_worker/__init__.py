"""The Prefill service: reads prompts, and lends their KV to decode workers."""
