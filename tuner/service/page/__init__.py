"""The page that shows a database: served live, or written as one file."""
