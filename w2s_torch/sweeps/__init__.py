"""Job identity, resuming and the fit cache of a sweep."""
