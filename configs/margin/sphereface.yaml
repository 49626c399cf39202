# cos(m·θ)
type: recognition.SphereFace
m: 1.35
# Leave the margin out of the gradient, as arcface_torch does. The exact gradient can draw all
# faces together. null is true, except in a run that an earlier release began.
straight_through: null
