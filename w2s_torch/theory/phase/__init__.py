"""The tables that `w2s-phase` plots: parameter grids, Gram spectra and tail probabilities."""
