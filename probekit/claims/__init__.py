"""Describing, checking, judging and wording a claim.

claim, recovered      what a recipe states
design                what claims know of the experiment, which the layers above supply
selectors             which rows a selector names, and each row's partner in a control
checks, data_checks   what is refused before the run, by the recipe and by the data
examples              which examples repeat an input, or are not held out
verdicts              from rows to verdicts, by way of choosing, independence and estimates
statistics, tails     the intervals, within what `scales` says of a metric
wording               a stored verdict in words
"""
