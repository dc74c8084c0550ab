"""`python -m boxps` is the `boxps` command."""

from boxps.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
