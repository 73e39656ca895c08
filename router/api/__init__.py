"""The servers that clients and operators call: gRPC and HTTP, behind one check of keys."""
