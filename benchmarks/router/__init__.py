"""The router on one core, against workers that only wait."""
