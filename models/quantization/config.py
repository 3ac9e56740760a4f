"""A checkpoint's quantization, whichever library wrote it: which matrices have which weight format."""

import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

from crossfeed.models.quantization.formats import PER_TENSOR, W8A8_BLOCK, WeightFormat
from crossfeed.models.quantization.quantized import Encoding
from crossfeed.models.quantization.storage import Kind, Shape

Formats = tuple[WeightFormat, ...]  # the ways in which a matrix may be stored, the likeliest first

# Activations and the KV cache are 16-bit or get dynamic scales, so their calibration is not needed.
_ACTIVATION_SCALES = tuple(f".{name}_scale" for name in ("input", "input_global", "activation"))
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_CALIBRATION = (
    *_ACTIVATION_SCALES,
    *_KV_SCALES,
    *(f".{name}_scale" for name in ("output", "q", "prob")),
    *(f".{name}_zero_point" for name in ("input", "output", "q", "k", "v")),
    ".k_bias",
    ".v_bias",
    ".weight_shape",
)
_UNUSED_SCALE_NOTICES = {
    _ACTIVATION_SCALES: "static activation scales are not used: activations are 16-bit, or FP8 with dynamic scales",
    _KV_SCALES: "KV cache scales are not used: only cache.dtype: fp8 quantizes the cache, with dynamic scales",
}
# Regular expressions may be written for vLLM's modules.
_VLLM_NAMES = {
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "wq_a": "fused_wqa_wkv",
    "wkv": "fused_wqa_wkv",
}


class ModuleNames:
    """Matches a module by whole dotted parts of its name, by a glob, or by `re:` and a regular expression."""

    def __init__(self, patterns: Collection[str]) -> None:
        expressions = [pattern for pattern in patterns if pattern.startswith("re:")]
        self._expressions = [_compile(pattern.removeprefix("re:")) for pattern in expressions]
        self._names = set(patterns) - set(expressions)
        self._last_parts = {name.rpartition(".")[2] for name in self._names}
        globs = [fnmatch.translate(name) for name in self._names if "*" in name]
        self._globs = re.compile("|".join(globs)) if globs else None

    def __contains__(self, module: str) -> bool:
        if (self._globs and self._globs.match(module)) or (self._names and self._has_parts_of(module)):
            return True
        parent, dot, name = module.rpartition(".")
        in_vllm = parent + dot + _VLLM_NAMES.get(name, name)
        return any(expression.match(module) or expression.match(in_vllm) for expression in self._expressions)

    def _has_parts_of(self, module: str) -> bool:
        parts = module.split(".")
        runs = combinations(range(len(parts) + 1), 2)
        return any(".".join(parts[i:j]) in self._names for i, j in runs if parts[j - 1] in self._last_parts)

    def renamed(self, renames: Sequence[tuple[str, str]]) -> "ModuleNames":
        def rename(name: str) -> str:
            name = name.removesuffix(".") + "."
            for old, new in renames:
                name = re.sub(old, new, name)
            return name.removesuffix(".")

        patterns = list(map(rename, self._names))
        for expression in self._expressions:
            # compressed-tensors writes a list of names as an expression, whose literal parts can be renamed.
            unescaped = expression.pattern.removeprefix("^").replace(r"\.", ".").removesuffix(".")
            patterns.append(f"re:{expression.pattern}")
            if rename(unescaped) != unescaped:
                patterns.append(f"re:{rename(unescaped)}")
        return ModuleNames(patterns)


def _compile(expression: str) -> re.Pattern[str]:
    try:
        return re.compile(expression)
    except re.error as error:
        raise ValueError(f"{expression!r} is not a regular expression: {error}") from None


@dataclass(frozen=True)
class FormatRule:
    formats: Formats  # none for matrices that are not quantized
    modules: ModuleNames | None = None  # all, if None
    only_routed_experts: bool = False


@dataclass(frozen=True)
class QuantizationConfig:
    rules: tuple[FormatRule, ...]  # the first that matches a matrix holds
    states_power_of_two_scales: bool = False
    has_zero_biases: bool = False  # AutoGPTQ gives a layer without a bias one of zeros
    is_weight_only: bool = False  # it was calibrated with 16-bit activations

    @cached_property
    def formats(self) -> Formats:
        """Each rule's likeliest format."""
        return tuple(rule.formats[0] for rule in self.rules if rule.formats)

    @cached_property
    def has_power_of_two_scales(self) -> bool:
        """Whether all FP8 weights have such scales, and so their activations get them too."""
        kinds = {each.scale_kind for each in self.formats if each.encoding is Encoding.FP8}
        return self.states_power_of_two_scales or kinds == {Kind.MX_SCALE}

    @cached_property
    def has_w8a8_weights(self) -> bool:
        return any(map(self.can_run_w8a8, self.formats))

    def can_run_w8a8(self, stored: WeightFormat) -> bool:
        fits = stored.block in (W8A8_BLOCK, PER_TENSOR) or self.has_power_of_two_scales
        return stored.encoding is Encoding.FP8 and fits

    def is_unused(self, tensor: str, loaded: Collection[str]) -> bool:
        """Whether serving can do without a tensor that is not among the `loaded` ones."""
        module, _, name = tensor.rpartition(".")
        is_zero_bias = self.has_zero_biases and name == "bias" and f"{module}.qweight" in loaded
        return is_zero_bias or tensor.endswith(_CALIBRATION)

    def renamed(self, renames: Sequence[tuple[str, str]]) -> "QuantizationConfig":
        """Applies a family's renames of tensors to the modules that the rules name."""
        rules = (replace(rule, modules=rule.modules and rule.modules.renamed(renames)) for rule in self.rules)
        return replace(self, rules=tuple(rules))

    def format_of(
        self, module: str, shape: Shape, routed_expert: bool, shapes: Mapping[str, Shape] | None
    ) -> WeightFormat | None:
        """A matrix's format, or None if it is not quantized. Given the checkpoint's `shapes`, its tensors decide.

        They are surer than a config, which names modules as its library knew them, and often leaves some out.
        """
        rules = [rule for rule in self.rules if routed_expert or not rule.only_routed_experts]
        matching = (rule.formats for rule in rules if rule.modules is None or module in rule.modules)
        stated = next(matching, ())
        if shapes is None:
            return stated[0] if stated else None

        def agreement(candidate: WeightFormat) -> tuple[bool, int]:
            tensors = candidate.tensors(*shape[-2:]).items()
            fits = [
                same_but_for_ones(shapes.get(f"{module}.{name}"), (*shape[:-2], *part))
                for name, (part, _) in tensors
            ]
            return all(fits), sum(fits)

        candidates = stated or [each for rule in rules for each in rule.formats]
        present = [each for each in candidates if f"{module}.{each.scales_name}" in shapes]
        return present[0] if len(present) == 1 else max(present, key=agreement, default=None)


def describe_unused_scales(tensors: Collection[str]) -> list[str]:
    """A notice for each kind of calibrated scale among a checkpoint's tensors."""
    notices = _UNUSED_SCALE_NOTICES.items()
    return [notice for suffixes, notice in notices if any(name.endswith(suffixes) for name in tensors)]


def same_but_for_ones(stored: Shape | None, expected: Shape) -> bool:
    """Libraries differ in the dimensions of size 1 that they give a scale."""
    return stored is not None and [n for n in stored if n != 1] == [n for n in expected if n != 1]
