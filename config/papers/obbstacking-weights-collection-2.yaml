# OBBStacking, Table V, second row: three more Swin members, here epochs of one longer training.
extends: obbstacking-weights-collection-1
members:
  swin18:
    model: oriented_rcnn
    backbone: swin
    epochs: 18
    keep_epochs: [9, 16]
    tile: 1024
    overlap: 500
    scales: [0.5, 1, 1.5]
    average_weights: false
    empty_tiles: false
    score_floor: 0.05
    max_detections: 2000
    mend_seams: false
  swin9: {checkpoint_of: swin18, epoch: 9}
  swin16: {checkpoint_of: swin18, epoch: 16}
paper:
  title: OBBStacking, Table V (collection 2)
  rows:
    oriented_rcnn: {w: 0.45}
    redet: {w: 0.24}
    swin: {w: 0.09}
    swin9: {w: 0.10}
    swin16: {w: 0.08}
    swin18: {w: 0.09}
