"""What an endless supply of background work costs interactive traffic, and how much of that work gets done."""

TARGET = 0.1
"""The share of its goodput that interactive traffic may lose."""
