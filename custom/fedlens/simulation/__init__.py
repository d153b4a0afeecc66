"""Simulated sites: one file split among them, or demo data."""
