# The margin rises with the embedding's norm, which comes to measure quality.
type: recognition.MagFace
min_norm: 10.0
max_norm: 110.0
min_margin: 0.45
max_margin: 0.8
penalty_weight: 35.0
# Leave the margin out of the gradient, as arcface_torch does. The exact gradient can draw all
# faces together. null acts as true, except when you resume a run from an older release.
straight_through: null
