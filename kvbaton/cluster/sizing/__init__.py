"""Fits workers to machines: hosts, devices, threads and KV memory."""
