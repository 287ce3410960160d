"""The rewrites, one a file. Each takes the program and says in its docstring what it needs and leaves."""
