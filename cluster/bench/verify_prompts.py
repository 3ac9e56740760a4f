"""The prompts that `crossfeed verify` has built in."""

# Long enough to pass the sliding windows and sparse attention's limits of the families that we serve.
_LEDGER = "".join(f"Crate {number} weighs {number * 37 % 91 + 9} kg. " for number in range(1, 500))

PROMPTS = (
    "The tide was already turning when the ferry left, and",
    "Question: A train covers 180 km in 2.5 hours. What is its mean speed?\nAnswer:",
    'def merge_sorted(left, right):\n    """Merges two sorted lists."""\n',
    '{"city": "Lisbon", "country": "Portugal", "landmarks": [',
    "Die drei größten Flüsse Europas sind",
    "भारत की सबसे लंबी नदी",
    "请用一句话解释为什么天空是蓝色的。",
    f"A ledger of the cargo. {_LEDGER}\nAccording to the ledger, crate 12 weighs",
)
