"""What CSV and Parquet share: which column is what, and where the pictures that a table lists lie."""
