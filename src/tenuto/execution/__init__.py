"""The execution of one node, against the journal."""
