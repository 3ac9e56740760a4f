"""What an engine may or may not be able to do. The router and the controller know engines by these alone."""

from enum import StrEnum


class Capability(StrEnum):
    GRAMMAR = "grammar"
    PROMPT_LOGPROBS = "prompt_logprobs"
    # A request whose tokens already hold part of the answer goes on as if it had never stopped:
    RESUME_GRAMMAR = "resume_grammar"
    RESUME_PENALTIES = "resume_penalties"  # presence and frequency, which count the answer alone
    RESUME_SEED = "resume_seed"  # with the noise that it would have had
    SWITCH_ROLE = "switch_role"
