"""The public functions, one module for each part of the manual."""
