"""Distances between the surfaces of two masks.

`elements` finds a mask's surface. From each element, `near` looks for the other surface close by,
and `far` measures the few that are left. `distances` runs these and gives the scores.
`columns`, `envelopes` and `reach` are parts of `far`.
"""
