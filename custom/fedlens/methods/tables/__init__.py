"""The stages that the jobs on tables share."""
