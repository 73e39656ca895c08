"""The router: front doors, text in and out, placement, and the life of a request."""
