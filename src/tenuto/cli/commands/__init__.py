"""A module per command or group of commands, each with a `register(app)`.

All are loaded for `--help`, so each imports the library only inside its functions.
"""
