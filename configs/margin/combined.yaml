# cos(m1·θ + m2) − m3
type: recognition.CombinedMargin
m1: 1.0
m2: 0.3
m3: 0.2
fallback: false
# Leave the margin out of the gradient, as arcface_torch does. The exact gradient can draw all
# faces together. null acts as true, except when you resume a run from an older release.
straight_through: null
