"""Decisions over a file of texts, and calibrations fitted to a labelled one."""
