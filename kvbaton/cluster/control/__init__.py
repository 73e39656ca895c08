"""The supervisor's control plane: it starts, health-checks, restarts, moves and replaces processes."""
