"""What a profile says of each rewrite, and the words for it. Nothing here is timed."""

from layerlag.diagnose.advice.proposals import batchnorm, conversions, grouped, widths

PROPOSERS = [widths.propose, batchnorm.unfused, batchnorm.listed_weights, grouped.propose]
PROPOSERS += [conversions.transposes, conversions.reorders]
