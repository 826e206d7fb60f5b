"""Reading and writing tables and array files."""
