"""Checks that what real chat templates write is parsed back, and is allowed by the grammars."""
