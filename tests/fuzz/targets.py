"""Each fuzz target, which takes bytes and asserts its parser's properties, and its seed inputs."""

from tests.fuzz import model_output, user_input

TARGETS = {
    "tool_calls": (model_output.tool_calls, model_output.tool_call_seeds),
    "reasoning": (model_output.reasoning, model_output.reasoning_seeds),
    "traces": (user_input.traces, user_input.trace_seeds),
    "quantities": (user_input.quantities, user_input.quantity_seeds),
}
