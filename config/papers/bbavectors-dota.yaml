# BBAVectors, Tables 1 and 3. The paper trains on train and val together.
dataset: {benchmark: dota-1.0}
retrain_with_val: true
members:
  rh: &bbavectors
    model: bbavectors
    scales: [0.5, 1]
    average_weights: false
    empty_tiles: false
    min_size: 10
    score_floor: 0.1
    max_detections: 500
    mend_seams: false
  r: {<<: *bbavectors, variant: r}
  wh_theta: {<<: *bbavectors, variant: wh_theta}
ensemble: {method: obbstacking}
paper:
  title: BBAVectors, Tables 1 and 3 (DOTA 1.0 test)
  rows:
    wh_theta: {ap50: 68.87}
    r: {ap50: 71.61}
    rh: {ap50: 72.32}
