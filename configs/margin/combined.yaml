# cos(m1·θ + m2) − m3
type: recognition.CombinedMargin
m1: 1.0
m2: 0.3
m3: 0.2
fallback: false
straight_through: false
