"""`Auto`, the default student: a cross-validated ensemble of linear students."""
