"""Boosted trees: their bins, their growth from histograms, and the counts that explain them."""
