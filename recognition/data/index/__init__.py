"""What is worked out once about a set, and kept: names, labels and offsets."""
