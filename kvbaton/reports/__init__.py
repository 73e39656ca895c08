"""What `bench`, `profile`, `plan` and `sweep` hand back: a table, JSON, CSV and one HTML page."""
