"""What `kvbaton serve` runs: the preflight checks, and then a rollout on a private or an existing Ray."""
