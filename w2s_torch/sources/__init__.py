"""Where rows come from. Each source checks its settings without importing torch."""
