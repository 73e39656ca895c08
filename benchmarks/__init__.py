"""Measurements of kvbaton against its peers. They are run from a checkout, and are not installed."""
