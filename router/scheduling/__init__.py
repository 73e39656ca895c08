"""Queueing, placement and retry rules. They do no I/O and read no clock, so the planner's simulator runs them too."""
