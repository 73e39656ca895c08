"""Embedding requests: their inputs, and the jobs that workers run for them."""
