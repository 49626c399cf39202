# AdaFace's mix (Kim, Jain and Liu, 2022), for models that must handle poor images.
defaults: [base, _self_]

flip: 0.5
crop: 0.2
crop_min_area: 0.2
low_resolution: 0.2
low_resolution_min_side: 0.2
color: 0.2
color_brightness: 0.5
color_contrast: 0.5
color_saturation: 0.5
