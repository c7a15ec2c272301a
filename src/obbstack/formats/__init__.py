"""Label and result files, one module for each format, behind `reading` and `writing`."""
