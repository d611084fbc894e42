"""FX graph to FX graph. `fp8_compile.backend` runs these in order:

expose   Dynamo's graph        keep every linear visible as a matmul
match    the joint graph       find each linear's three matmuls
select                         choose a recipe for each, or give a reason
gains                          keep those that are expected to pay
rewrite                        insert amax, quantize, scaled_mm and dequantize
experts                        the same, for stacked and grouped weights
look_ups                       all three, for embeddings
hoist    forward and backward  take cached weights as inputs, and merge projections
bags                           make one op of all the embedding bags
residuals                      store the residual stream, in inference
few_tokens                     choose each served matmul's kernel
fuse                           merge the quantize work on one tensor
"""
