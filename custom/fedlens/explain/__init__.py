"""Explainers. They know nothing of federation."""
