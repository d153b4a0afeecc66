"""Warnings about the data."""
