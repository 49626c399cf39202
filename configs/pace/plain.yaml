# The recipe as it is written.
name: plain
