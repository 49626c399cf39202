# Hard negatives count more as training goes on.
type: recognition.CurricularFace
m: 0.5
momentum: 0.01
