"""Estimates how far zeroing small weights could move a model's outputs on inputs that were not tried.

A run on one input, the sample, says nothing about a path that it leaves unused, such as one multiplied by a
Relu that gave 0. So every value in the graph gets `Bounds`: how large and how small it can be on any input of
the sample's scale, and how far zeroing each tensor's small weights can move it.

The result is an estimate and not a proof. Strict intervals would grow tenfold or more in every layer, so the
terms of a sum are added in quadrature, and magnitudes are adjusted towards those seen on the sample. An error
that is lost in the rounding of a sum is dropped, which happens to most errors within a layer or two.
"""
