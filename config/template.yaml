# Paths start from this file. Try `obbstack check` on it, then `obbstack run`.
dataset:
  images: images
  labels: labels
  # Without `splits`, val and test each get 15% of the scenes, or of the ground if scenes are few.
  # class_column: type       # of a map layer or table, if it cannot be guessed
  # area: labelled.gpkg      # the ground that was labelled, if not all of it
  # bands: [3, 2, 1]         # red, green and blue
  # resolution: 0.5          # metres a pixel, if the scenes differ
members:
  # `small` trains on a CPU. With a GPU, `size: paper` is the published network.
  centre: {model: bbavectors, size: small}
  rcnn: {model: oriented_rcnn, size: small}
  # swin: {model: oriented_rcnn, backbone: swin, epochs: 12}
  # theirs: {detections: {val: other/val, test: other/test}}
ensemble:
  method: auto
  # precision: 0.9           # cut map output for this precision, not for the best F1
