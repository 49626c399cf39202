# The accuracy of the recipe as it is written, in a share of its steps. See docs/speed.md.
name: fast
