# cos θ − m
type: recognition.CosFace
m: 0.35
