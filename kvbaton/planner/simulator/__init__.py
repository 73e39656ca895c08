"""A discrete-event simulation. Time and tokens are made up; every decision is the router's or the scheduler's own."""
