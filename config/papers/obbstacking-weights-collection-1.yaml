# OBBStacking, Table V, first row. The paper names no data set; its scores point to FAIR1M.
extends: obbstacking-fair1m
paper:
  title: OBBStacking, Table V (collection 1)
  rows:
    oriented_rcnn: {ap50: null, w: 0.57}
    redet: {ap50: null, w: 0.34}
    swin: {ap50: null, w: 0.24}
    nms: null
    wbf: null
    obbstacking: null
