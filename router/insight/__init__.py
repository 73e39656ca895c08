"""Where the time goes: recent requests, their diagnosis, metrics, spans and the page."""
