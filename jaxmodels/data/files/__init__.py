"""Reading rows from files as people save them: plain lines, JSON, CSV and Parquet."""
