# cos(m·θ)
type: recognition.SphereFace
m: 1.35
# Leave the margin out of the gradient, as arcface_torch does. The exact gradient can draw all
# faces together. null acts as true, except when you resume a run from an older release.
straight_through: null
