"""Rows from files and datasets."""
