"""The `captioner` command. Its interface is the command line; nothing here is meant to be imported."""
