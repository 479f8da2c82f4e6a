"""The one reader of files and tables, for ingest, evaluation, training and classifying."""
