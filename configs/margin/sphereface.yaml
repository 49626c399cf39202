# cos(m·θ)
type: recognition.SphereFace
m: 1.35
