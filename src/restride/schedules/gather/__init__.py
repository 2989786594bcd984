"""Moves through an index. Each schedule is a way to read the table no more often than need be."""
