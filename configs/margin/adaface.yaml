# The margin follows the embedding's norm, as a sign of the image's quality.
type: recognition.AdaFace
m: 0.4
h: 0.333
momentum: 0.01
# Its authors weigh the samples by the exact gradient.
straight_through: false
