"""The named experiments, as functions of data and learners. They read no config."""
