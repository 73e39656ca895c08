"""How far the planner is from measurements, and how fast it is. docs/planning.md has the results and the sources."""
