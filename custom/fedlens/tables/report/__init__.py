"""The report of a job on tables, chapter by chapter."""
