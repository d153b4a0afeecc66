"""Synthetic backgrounds for Shapley values, built from sums over the sites."""
