"""The page that `boxps report` writes.

`history` reads a run's metrics, and works without matplotlib. `charts` draws them, and `page` lays
them out.
"""
