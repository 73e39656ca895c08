"""Decisions: probabilities read from a prompt's last logits, with no decode step."""
