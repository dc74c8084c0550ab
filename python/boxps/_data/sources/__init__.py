"""Files, Arrow streams and dataframes, as inputs for the core."""
