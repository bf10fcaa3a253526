"""Reads rows from files and datasets. Start at `row_reader`, which picks a reader by format."""
