# cos(θ + m)
type: recognition.ArcFace
m: 0.5
# Past θ + m = π, use cos θ − m·sin m.
fallback: false
# Leave the margin out of the gradient, as arcface_torch does. The exact gradient can draw all
# faces together. null is true, except in a run that an earlier release began.
straight_through: null
