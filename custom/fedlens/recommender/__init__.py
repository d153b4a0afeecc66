"""All that is particular to recommendations."""
