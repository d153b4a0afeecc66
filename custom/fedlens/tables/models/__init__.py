"""The families of model for tables, and their training."""
