"""Where workers, placements, the prefix index and hit counts are kept. No token waits for it."""
