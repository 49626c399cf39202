"""Text files that users write: one table reader, and the lists built on it."""
