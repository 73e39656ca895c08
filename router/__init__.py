"""The router: the APIs, input and output processing, scheduling, and the life of a request."""
