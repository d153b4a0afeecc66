"""Ask the sites, get a sum: the Federation interface, site steps and the gate."""
