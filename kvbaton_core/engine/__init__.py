"""The engine seam, the loop that drives an engine, and the scheduler."""
