# OBBStacking, Table II. Given the directory of Table I's run, only the second trainings are new.
extends: obbstacking-dota-1
retrain_with_val: true
paper:
  title: OBBStacking, Table II (DOTA 1.0 test, members retrained with val)
  rows:
    oriented_rcnn: {ap50: 80.81}
    redet: {ap50: 79.16}
    swin: {ap50: 77.77}
    nms: {ap50: 80.96}
    wbf: {ap50: 81.30}
    obbstacking: {ap50: 81.74}
