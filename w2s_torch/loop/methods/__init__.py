"""The methods that train a student from a teacher, other than `Plain`."""
