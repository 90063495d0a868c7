"""The `ruqlm` command. It imports the library only inside a command, because that loads torch."""
