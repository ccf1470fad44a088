"""What the rows of a table mean: their ids, lookups in both directions, and comparisons by id."""
