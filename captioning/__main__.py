"""Runs the `gridlstm` command as `python -m gridlstm.captioning`."""

from gridlstm.captioning.cli import main

if __name__ == "__main__":
    main()
