"""The name by which `jobs/suggested_recipe.py` parses its recipe."""

from modelops.jobs.spec import Recipe, parse_recipe


def recipe_in(_document: object, _problems: object, text: str) -> Recipe:
    return parse_recipe(text.encode(), "the suggested recipe")
