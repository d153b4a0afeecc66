"""Ask the sites, get a sum: stages, steps, the gate and the journal."""
