"""Each KV transport against its bare library, and how much of a transfer hides behind prefill."""
