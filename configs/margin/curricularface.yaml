# Hard negatives count more as training goes on.
type: recognition.CurricularFace
m: 0.5
momentum: 0.01
# Leave the margin out of the gradient, as arcface_torch does. The exact gradient can draw all
# faces together. null acts as true, except when you resume a run from an older release.
straight_through: null
