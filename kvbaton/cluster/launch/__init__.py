"""What `kvbaton serve` runs: the checks, Redis, Ray, and a rollout."""
