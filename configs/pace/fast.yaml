# Aims at the recipe's accuracy in fewer steps, a fifth by default.
name: fast
