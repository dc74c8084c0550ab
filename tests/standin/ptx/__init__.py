"""Translates PTX into C++, instruction by instruction, and compiles that for the stand-in."""
