"""Hugging Face's models note in a table, as they are built, which outputs their layers can give. A copy does not."""

import sys


def is_a_model(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def register(model: object) -> None:
    """Without it, `output_hidden_states=True` gives None in another process."""
    table = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", {})  # older releases need none
    dict.update(table, {str(type(model)): getattr(model, "_can_record_outputs", None)})
