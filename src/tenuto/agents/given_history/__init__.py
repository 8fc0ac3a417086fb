"""History that an agent did not make itself: imported, passed as input, or its workflow's."""
