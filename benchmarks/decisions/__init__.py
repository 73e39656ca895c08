"""Decisions on a running cluster: their speed, and their calibration on public data."""
