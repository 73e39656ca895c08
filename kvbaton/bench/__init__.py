"""Experiments on a live server: load, a profile of one worker, and a sweep over pool ratios."""
