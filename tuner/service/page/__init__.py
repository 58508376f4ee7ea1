"""The web page that shows a database, served live or written as one file.

`contents.py` reads what the page shows, and `rendering.py` puts that into `templates/`.
"""
