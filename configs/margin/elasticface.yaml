# A random margin for each sample. For the cosine form, set angular=false and m=0.35.
type: recognition.ElasticFace
m: 0.5
deviation: 0.05
angular: true
