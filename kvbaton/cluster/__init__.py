"""Puts a cluster together: checks, the model download, Redis, Ray, and the actors."""
