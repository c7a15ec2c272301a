# OBBStacking, Table III.
extends: obbstacking-dota-1
dataset: {benchmark: fair1m}
paper:
  title: OBBStacking, Table III (FAIR1M test)
  variant: area
  rows:
    oriented_rcnn: {ap50: 47.77}
    redet: {ap50: 46.98}
    swin: {ap50: 47.00}
    nms: {ap50: 51.85}
    wbf: {ap50: 51.96}
    obbstacking: {ap50: 52.42}
