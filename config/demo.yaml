# `obbstack demo` draws the scenes and puts this file beside them. Nothing is downloaded.
dataset:
  images: scenes/images
  labels: scenes/labelTxt
  splits: {train: scenes/splits/train.txt, val: scenes/splits/val.txt, test: scenes/splits/test.txt}
members:
  centre: &quick
    model: bbavectors
    size: small
    backbone: resnet10t
    pretrained: false
    scales: 0.75
    crop: 96
    batch: 16
    epochs: 16
    learning_rate: 0.003
    views: 2
  rcnn:
    <<: *quick
    model: oriented_rcnn
    epochs: 12
    roi_samples: 24
    proposals: 48
    learning_rate: 0.002
