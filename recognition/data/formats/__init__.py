"""One reader for each way in which a set of faces is stored."""
