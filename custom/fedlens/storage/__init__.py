"""The result folder and the journal as files."""
