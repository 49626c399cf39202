# A random margin for each sample. For the cosine form, set angular=false and m=0.35.
type: recognition.ElasticFace
m: 0.5
deviation: 0.05
angular: true
# Leave the margin out of the gradient, as arcface_torch does. The exact gradient can draw all
# faces together. null acts as true, except when you resume a run from an older release.
straight_through: null
