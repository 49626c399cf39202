"""Finding faces and their landmarks in photographs."""
