"""The subcommands of `bitfold`."""
