"""Scripts for building and checking kvbaton. They are not installed."""
