"""One thin module a command: it parses, calls one library function and prints."""
