"""The page that `boxps report` writes. `history` works without matplotlib."""
