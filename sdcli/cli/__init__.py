"""The command line: parsing, terminal output and exit codes."""
