"""`make bench-tiers`: a cluster with a store against one without, and the planner against both."""
