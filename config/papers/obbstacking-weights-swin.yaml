# OBBStacking, Table IV: the Swin family alone.
extends: obbstacking-weights-collection-2
members: {oriented_rcnn: null, redet: null}
paper:
  title: OBBStacking, Table IV (the Swin family)
  rows:
    oriented_rcnn: null
    redet: null
    swin: {w: 0.1705, p: 0.5028, g: 0.3390, val_ap50: 48.21}
    swin9: {w: 0.2062, p: 0.5690, g: 0.3625, val_ap50: 48.80}
    swin16: {w: 0.1283, p: 0.4406, g: 0.2912, val_ap50: 46.63}
    swin18: {w: 0.1542, p: 0.4504, g: 0.3423, val_ap50: 47.99}
