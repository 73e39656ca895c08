"""The worker process: one engine, with the prefill and decode services mounted on it."""
