"""Descriptions of the candidate names in the mixture that `method=auto` reports."""

_LABEL_SOURCES = {
    "none": "the teacher's pseudolabels",
    "teacher": "the teacher's pseudolabels",
    "joint": "labels from the first round's mixture",
}
_PENALTY_LEVELS = {"0": "strongest", "1": "second strongest", "2": "second weakest", "3": "weakest"}
_SELF_TRAINING_PENALTIES = {"narrow": "strong", "wide": "weak"}
_CHOICE_FAMILIES = {
    "ridge": "Ridge scorer of the teacher's pseudolabels",
    "self_trained": "Ridge scorer, refitted on its own top choices",
    "clean_ridge": "Ridge scorer of the clean rows",
}


def describe_candidate(name: str) -> str:
    """Describe a candidate in one sentence.

    Args:
        name: `FAMILY/CANDIDATE`, a key of `method.mixture` in `result.json`.

    Returns:
        The description, or an empty string for a name that `auto` does not use.

    Examples:
        >>> describe_candidate("clean/ridge")
        'Ridge probe of the clean rows.'
    """
    family, _, candidate = name.partition("/")
    if family == "clean":
        return f"{candidate.capitalize()} probe of the clean rows."
    if description := _CHOICE_FAMILIES.get(family):
        return f"{description}, with a penalty of {candidate} times the features' total variance."
    if not (labels := _LABEL_SOURCES.get(family)):
        return ""
    match candidate.split("_"):
        case ["logits"]:
            return f"Ridge regression on the logits of {labels}."
        case ["soft" | "hard" as kind, level] if level in _PENALTY_LEVELS:
            penalty = _PENALTY_LEVELS[level]
            return f"Linear discriminant of {labels} ({kind}), with the {penalty} of 4 penalties."
        case ["narrow" | "wide" as kind, round_count]:
            return (
                f"Linear discriminant of {labels}, self-trained for {round_count} rounds "
                f"with a {_SELF_TRAINING_PENALTIES[kind]} penalty."
            )
    return ""
