"""Checks kvbaton on this machine's GPU, and prints one report. docs/gpu-check.md explains each line."""
