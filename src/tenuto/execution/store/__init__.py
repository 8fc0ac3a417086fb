"""`ctx.store`: a dictionary whose changes are saved with the node that made them.

A node begins with its parent's contents. When it ends, its changes are made to the parent's, on
the first run as on a replay. So the contents at any node follow from the saved nodes before it.
"""
