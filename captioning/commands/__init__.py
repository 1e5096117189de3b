"""The subcommands, grouped by subject. `cli.py` joins them into one program."""
