"""One rank's job as it is in memory, whatever library built it."""
