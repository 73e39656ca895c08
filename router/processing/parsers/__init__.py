"""Streaming parsers for a model's thinking and tool calls."""
