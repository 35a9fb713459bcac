"""Convert logged transitions, from arrays or files, to validated arrays. This package uses neither torch nor SB3."""
