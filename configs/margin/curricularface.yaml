# Hard negatives count more as training goes on.
type: recognition.CurricularFace
m: 0.5
momentum: 0.01
# Leave the margin out of the gradient, as arcface_torch does. The exact gradient can draw all
# faces together. null is true, except in a run that an earlier release began.
straight_through: null
