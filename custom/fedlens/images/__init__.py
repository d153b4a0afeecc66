"""All that is particular to images."""
