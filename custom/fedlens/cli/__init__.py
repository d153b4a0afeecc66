"""The `fedlens` command."""
