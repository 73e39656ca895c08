"""The gRPC services: Inference and Admin."""
