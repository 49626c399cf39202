# Affine and colour jitter, for small sets that a model would otherwise memorise.
defaults: [base, _self_]

flip: 0.5
affine: 0.8
affine_degrees: 10.0
affine_scale: 0.1
affine_shift: 0.05
color: 0.8
color_brightness: 0.3
color_contrast: 0.3
color_saturation: 0.3
