"""CLI commands. Each imports its dependencies lazily, so that `sonant --help` is fast."""
