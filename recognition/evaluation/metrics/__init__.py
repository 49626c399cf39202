"""From scores to figures and their intervals."""
