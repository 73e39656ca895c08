"""The engine interface, the loop that drives an engine, and the scheduler."""
