"""Reading rows from files as people save them: plain lines, JSON, CSV and Parquet.

`data_file.DataFile` opens a file, and hands it to the reader for its format.
"""
