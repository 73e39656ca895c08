"""Grammars that hold an answer to a request's schema and tools."""
