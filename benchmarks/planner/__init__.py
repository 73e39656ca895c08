"""How far the planner is from measurements, and how fast it is. docs/performance.md has the results and sources."""
