"""Where records come from: paths and remote files, and the formats that pyarrow reads."""
