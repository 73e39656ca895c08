"""The supervisor's control loop, which starts, restarts, moves and replaces processes."""
