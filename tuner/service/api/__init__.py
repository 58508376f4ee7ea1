"""The HTTP server of `veritune serve`. Start reading at `server.py`."""
