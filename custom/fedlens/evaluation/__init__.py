"""Metrics, their intervals and decisions, all from sums."""
