"""Drift: the training rows' distribution as a result keeps it, and how new rows differ from it."""
