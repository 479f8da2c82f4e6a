"""Documents and tables in, parquet out."""
