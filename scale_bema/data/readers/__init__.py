"""Rows from files and datasets. `row_reader` is the entry, and picks one of the other modules."""
