"""All that is particular to tables."""
