"""A reader and a writer that share nothing with the package, for planting faults in."""
