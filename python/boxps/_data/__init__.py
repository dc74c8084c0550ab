"""Describes a dataset's input to the core, which does the parsing.

`fs` finds the files, `schema` completes the `settings` from their headers, and `sources` opens them
as inputs for the core. A format's name and extensions are in `formats`.
"""
