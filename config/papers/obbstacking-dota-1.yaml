# OBBStacking, Table I: members learn on train, the meta-learner on val, and test goes to the server.
dataset: {benchmark: dota-1.0}
members:
  oriented_rcnn: &multiscale
    model: oriented_rcnn
    tile: 1024
    overlap: 500
    scales: [0.5, 1, 1.5]
    batch: 4
    learning_rate: 0.01
    average_weights: false
    empty_tiles: false
    score_floor: 0.05
    max_detections: 2000
    mend_seams: false
  redet:
    <<: *multiscale
    model: redet
  swin:
    <<: *multiscale
    backbone: swin
    batch: 2
    learning_rate: 1.0e-4
ensemble: {method: obbstacking}
paper:
  title: OBBStacking, Table I (DOTA 1.0 test)
  rows:
    oriented_rcnn: {ap50: 79.86}
    redet: {ap50: 78.56}
    swin: {ap50: 76.58}
    nms: {ap50: 80.83}
    wbf: {ap50: 80.89}
    obbstacking: {ap50: 81.50}
