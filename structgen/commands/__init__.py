"""The subcommands of `structgen`, and the files that they read and write."""
