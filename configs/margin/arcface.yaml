# cos(θ + m)
type: recognition.ArcFace
m: 0.5
# Past θ + m = π, use cos θ − m·sin m.
fallback: false
# Leave the margin out of the gradient, as arcface_torch does. The exact gradient can draw all
# faces together. null acts as true, except when you resume a run from an older release.
straight_through: null
