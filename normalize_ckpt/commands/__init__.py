"""One module for each command. This file imports nothing, so that `verify` starts quickly."""
