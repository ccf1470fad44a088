"""A file for each format. To add one, give it a `Format` and list that in `recognition`."""
