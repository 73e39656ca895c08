"""gRPC between kvbaton's own processes: addresses, authentication and messages."""
