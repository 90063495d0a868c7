"""What the commands and the library both need, with no heavy import: errors, source names and safe output."""
