"""This package carries a command to one node's daemon, through the Node's annotations."""
