"""Released names that nothing in the project uses any more."""

from typing import Any

from nanogpt_inference.loading.weights import saved_fields
from nanogpt_inference.terminal.session import given_lines


def saved_gelu(state_dict: Any) -> str | None:
    return saved_fields(state_dict).get("gelu")


def given_prompts(s: Any) -> dict[str, Any]:
    return {place: line.prompt for place, line in given_lines(s).items()}
