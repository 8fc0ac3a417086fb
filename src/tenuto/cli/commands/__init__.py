"""A module per group of commands, each with a `register(app)`.

All are loaded for `--help`, so each imports the heavy parts of the library inside its functions.
"""
