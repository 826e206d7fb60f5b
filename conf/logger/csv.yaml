kind: csv  # writes curves/NAME.csv in the run's directory
