"""Exact geometry of rotated boxes, in float64.

x runs right and y runs down; pixel (row i, column j) covers [j, j + 1) x [i, i + 1).
*Corners* are ``(N, 4, 2)`` quadrilaterals in either winding. *Rectangles* are ``(N, 5)`` rows
``cx, cy, w, h, angle``, the angle in radians from +x to the ``w`` side, positive towards +y.
"""
