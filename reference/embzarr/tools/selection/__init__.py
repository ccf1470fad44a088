"""Choose rows of a table: read ids as people write them, and stream the rows that they name."""
