# Aims at the recipe's accuracy in fewer steps.
name: fast
