# BBAVectors, Tables 2 and 3: whole images at 608 pixels. The paper's speeds are from a TITAN X.
dataset: {benchmark: hrsc2016}
members:
  rh: &bbavectors
    model: bbavectors
    whole_scenes: true
    epochs: 100
    patience: 20
    average_weights: false
    score_floor: 0.1
    max_detections: 500
  r: {<<: *bbavectors, variant: r}
  wh_theta: {<<: *bbavectors, variant: wh_theta}
ensemble: {method: obbstacking}
paper:
  title: BBAVectors, Tables 2 and 3 (HRSC2016 test)
  rows:
    wh_theta: {ap50: 83.40}
    r: {ap50: 88.22, fps: 12.88}
    rh: {ap50: 88.6, fps: 11.69}
