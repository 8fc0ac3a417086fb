"""Chat and embedding models. No other package sends requests to them."""
