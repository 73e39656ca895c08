"""Simulates layouts of a cluster under a workload, and searches them. It loads neither torch nor Ray."""
