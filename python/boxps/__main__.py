"""`python -m boxps` is the `boxps` command."""

from boxps._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
