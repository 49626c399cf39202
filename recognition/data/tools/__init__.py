"""The work behind the `recognition data` commands."""
