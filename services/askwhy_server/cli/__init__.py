"""The `askwhy` command, one file for each subcommand."""
