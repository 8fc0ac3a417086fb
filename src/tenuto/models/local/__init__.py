"""`local:` chat models, which run inside this process through mistralrs."""
