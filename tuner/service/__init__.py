"""The queue, the HTTP API and the page."""
