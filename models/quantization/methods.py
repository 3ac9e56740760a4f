"""Each library's `quantization_config`. A value that is not implemented is left out of its key's type."""

from collections import defaultdict
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PositiveInt,
    ValidationInfo,
    model_validator,
)

from crossfeed.models.quantization.config import FormatRule, Formats, ModuleNames, QuantizationConfig
from crossfeed.models.quantization.formats import (
    MODELOPT_NVFP4,
    MX_BLOCK,
    MXFP4,
    MXFP8,
    PACKED_NVFP4,
    PER_CHANNEL,
    PER_TENSOR,
    W8A8_BLOCK,
    WHOLE,
    AwqInt4,
    GptqInt4,
    PackedInt4,
    SignedInt4,
    WeightFormat,
    either_scale_name,
)
from crossfeed.models.quantization.quantized import Encoding
from crossfeed.models.quantization.storage import SCALE, Kind

Block = tuple[PositiveInt, PositiveInt]
GroupSize = Literal[-1] | PositiveInt  # -1 for a whole row
Empty = Annotated[None, BeforeValidator(lambda value: value or None)]

_MODELOPT_FORMATS: dict[str, Formats] = {
    "NVFP4": (MODELOPT_NVFP4,),
    "W4A16_NVFP4": (MODELOPT_NVFP4,),
    "FP8": (WeightFormat(Encoding.FP8, PER_TENSOR),),
    "FP8_PER_CHANNEL_PER_TOKEN": (WeightFormat(Encoding.FP8, PER_CHANNEL),),
    "FP8_PB_WO": either_scale_name(Encoding.FP8, W8A8_BLOCK, Kind.BLOCK_SCALE),
    "MXFP8": MXFP8,
    "MXFP4": MXFP4,
}
ModelOptAlgo = Literal[
    "NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "MXFP4"
]


def _any_of(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


def _group(size: int) -> tuple[int, int]:
    return 1, WHOLE if size == -1 else size


class QuantMethod(BaseModel):
    ignored_layers: list[str] | None = _any_of("ignored_layers", "modules_to_not_convert")

    def rules(self) -> list[FormatRule]:
        """The rules for the layers that are not ignored."""
        raise NotImplementedError

    def is_weight_only(self) -> bool:
        """Whether it says that its FP8 weights get 16-bit activations."""
        return False

    def resolve(self) -> QuantizationConfig:
        rules = FormatRule((), ModuleNames(self.ignored_layers or ())), *self.rules()
        return QuantizationConfig(rules, is_weight_only=self.is_weight_only())


class ModelOptLayer(BaseModel):
    quant_algo: ModelOptAlgo


def _modelopt_rules(layers: dict[str, ModelOptLayer]) -> list[FormatRule]:
    by_algo = defaultdict(list)
    for name, layer in layers.items():
        by_algo[layer.quant_algo].append(name)
    return [FormatRule(_MODELOPT_FORMATS[algo], ModuleNames(names)) for algo, names in by_algo.items()]


class ModelOptMethod(QuantMethod):
    quant_method: Literal["modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mixed"]
    quant_algo: Literal[ModelOptAlgo, "MIXED_PRECISION"] | None  # None if only the KV cache was calibrated
    quantized_layers: dict[str, ModelOptLayer] = {}
    ignored_layers: list[str] | None = _any_of("exclude_modules", "ignore")

    def rules(self) -> list[FormatRule]:
        if self.quant_algo == "MIXED_PRECISION":
            if not self.quantized_layers:
                raise ValueError("quant_algo is MIXED_PRECISION, but quantized_layers is missing")
            return _modelopt_rules(self.quantized_layers)
        return [FormatRule(_MODELOPT_FORMATS[self.quant_algo])] if self.quant_algo else []

    def is_weight_only(self) -> bool:
        algos = {self.quant_algo, *(layer.quant_algo for layer in self.quantized_layers.values())}
        return algos.isdisjoint({"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8"})


class Fp8Method(QuantMethod):
    """FP8 or MXFP8, whose routed experts may have a 4-bit format."""

    quant_method: Literal["fp8", "mxfp8", "w4afp8"]
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    scale_fmt: Literal["ue8m0", "float"] | None = None  # a weight's scales are read as their own type says
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    weight_block_size: Block | None = None
    expert_dtype: Literal["fp4", "fp8"] | None = None
    moe_quant_algo: Literal["NVFP4"] | None = None
    moe_quant_format: Literal["nvfp4-pack-quantized"] | None = None
    quantized_layers: dict[str, ModelOptLayer] = {}  # those that ModelOpt converted afterwards
    group_size: PositiveInt = 128  # of W4AFP8

    def rules(self) -> list[FormatRule]:
        experts = FormatRule(self._expert_formats(), only_routed_experts=True)
        rules = [*_modelopt_rules(self.quantized_layers), *([experts] if experts.formats else [])]
        return [*rules, FormatRule(self._formats())]

    def resolve(self) -> QuantizationConfig:
        return replace(super().resolve(), states_power_of_two_scales=self.scale_fmt == "ue8m0")

    def _formats(self) -> Formats:
        if self.quant_method == "mxfp8":
            return either_scale_name(Encoding.FP8, self.weight_block_size or MX_BLOCK, Kind.MX_SCALE)
        blocks = [self.weight_block_size] if self.weight_block_size else [W8A8_BLOCK, PER_TENSOR, PER_CHANNEL]
        return sum((either_scale_name(Encoding.FP8, block, Kind.BLOCK_SCALE) for block in blocks), ())

    def _expert_formats(self) -> Formats:
        if self.quant_method == "w4afp8":
            return (SignedInt4(Encoding.INT4, _group(self.group_size), scales_name=SCALE),)
        if self.moe_quant_algo and not self.quantized_layers:
            return (PACKED_NVFP4,) if self.moe_quant_format else (MODELOPT_NVFP4, PACKED_NVFP4)
        return MXFP4 if self.expert_dtype == "fp4" else ()


class BlockInt8Method(QuantMethod):
    quant_method: Literal["blockwise_int8"]
    weight_block_size: Block

    def rules(self) -> list[FormatRule]:
        return [FormatRule(either_scale_name(Encoding.INT8, self.weight_block_size, Kind.FLOAT_SCALE))]


class AwqMethod(QuantMethod):
    quant_method: Literal["awq"]
    bits: Literal[4] = _any_of("bits", "w_bit", default=...)
    group_size: GroupSize = _any_of("group_size", "q_group_size", default=...)
    version: Literal["gemm", "GEMM"] = "gemm"
    zero_point: Literal[True] = True

    def rules(self) -> list[FormatRule]:
        stored = AwqInt4(Encoding.INT4, _group(self.group_size), Kind.FLOAT_SCALE, "qweight", "scales", True)
        return [FormatRule((stored,))]


class GptqMethod(QuantMethod):
    quant_method: Literal["gptq"]
    bits: Literal[4]
    group_size: GroupSize
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] = _any_of("checkpoint_format", "format", default="gptq")
    is_marlin_format: Literal[False] = False
    dynamic: dict[str, Empty] | None = None  # by a regular expression; `-:` leaves its layers out

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.desc_act and self.group_size != -1 and not self.static_groups:
            raise ValueError("desc_act = True is not supported")
        return self

    def rules(self) -> list[FormatRule]:
        block, offset = _group(self.group_size), int(self.checkpoint_format == "gptq")
        stored = GptqInt4(Encoding.INT4, block, Kind.FLOAT_SCALE, "qweight", "scales", not self.sym, offset)
        left_out = ModuleNames([f"re:{key[2:]}" for key in self.dynamic or () if key.startswith("-:")])
        return [FormatRule((), left_out), FormatRule((stored,))]

    def resolve(self) -> QuantizationConfig:
        return replace(super().resolve(), has_zero_biases=True)


CompressedFormat = Literal[
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "pack-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
]


class CompressedWeights(BaseModel):
    num_bits: Literal[4, 8]
    type: Literal["int", "float"]
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"]
    symmetric: bool = True
    group_size: GroupSize | None = None
    block_structure: Block | None = None
    actorder: Literal["weight", "static", False] | None = None  # these keep the columns in order

    def stored_as(self, layout: str) -> WeightFormat:
        blocks = {"tensor": PER_TENSOR, "channel": PER_CHANNEL, "block": self.block_structure or W8A8_BLOCK}
        block = blocks.get(self.strategy) or _group(self.group_size or -1)
        match layout, self.type, self.num_bits, self.symmetric:
            case "pack-quantized", "int", 4, _ if block[0] == 1:
                return PackedInt4(
                    Encoding.INT4, block, values_name="weight_packed", has_zero_points=not self.symmetric
                )
            case "nvfp4-pack-quantized", "float", 4, True if block == PACKED_NVFP4.block:
                return PACKED_NVFP4
            case "mxfp4-pack-quantized", "float", 4, True:
                return WeightFormat(Encoding.FP4, block, Kind.MX_SCALE, "weight_packed")
            case "mxfp8-quantized", "float", 8, True:
                return WeightFormat(Encoding.FP8, block, Kind.MX_SCALE)
            case "float-quantized" | "naive-quantized", "float", 8, True:
                return WeightFormat(Encoding.FP8, block)
            case "int-quantized" | "naive-quantized", "int", _, True:
                return WeightFormat(Encoding.INT8, block)
        stated = f"{'' if self.symmetric else 'asymmetric '}{self.type}{self.num_bits} by {self.strategy}"
        raise ValueError(f"format = {layout!r} with {stated} is not supported")


class CompressedGroup(BaseModel):
    targets: list[str]
    weights: CompressedWeights | None = None
    input_activations: object = None
    format: CompressedFormat | Literal["dense"] | None = None


def _unless_dense(sparsity: object) -> object:
    """The format `dense` stores a matrix with its zeros, so its sparsity needs no support."""
    return None if isinstance(sparsity, dict) and sparsity.get("format") == "dense" else sparsity


class CompressedTensorsMethod(QuantMethod):
    quant_method: Literal["compressed-tensors"]
    format: Literal[CompressedFormat, "mixed-precision", "dense"]
    config_groups: dict[str, CompressedGroup]
    ignored_layers: list[str] | None = _any_of("ignore")
    sparsity_config: Annotated[Empty, BeforeValidator(_unless_dense)] = None
    transform_config: Empty = None

    def rules(self) -> list[FormatRule]:
        """Targets by name come before the target `Linear`."""
        named, others = [], []
        for group in self.config_groups.values():
            if group.weights:
                formats = (group.weights.stored_as(group.format or self.format),)
                named.append(FormatRule(formats, ModuleNames(group.targets)))
                others += [FormatRule(formats)] * ("Linear" in group.targets)
        return named + others

    def is_weight_only(self) -> bool:
        return not any(
            group.input_activations
            for group in self.config_groups.values()
            if group.weights and group.weights.num_bits == 8
        )


class QuarkWeights(BaseModel):
    dtype: Literal["fp4", "fp8_e4m3"]
    qscheme: Literal["per_tensor", "per_channel", "per_group"]
    group_size: PositiveInt | None = None
    scale_format: str | None = None

    def formats(self) -> Formats:
        match self.dtype, self.qscheme, self.group_size, self.scale_format:
            case "fp4", "per_group", 32, "e8m0":
                return MXFP4
            case "fp8_e4m3", "per_tensor" | "per_channel", _, _:
                return (
                    WeightFormat(Encoding.FP8, PER_TENSOR if self.qscheme == "per_tensor" else PER_CHANNEL),
                )
        raise ValueError(f"weights with {self} are not supported")


class QuarkLayer(BaseModel):
    weight: QuarkWeights | None = None
    input_tensors: object = None
    bias: None = None

    def rule(self, modules: ModuleNames | None = None) -> FormatRule:
        return FormatRule(self.weight.formats() if self.weight else (), modules)


class QuarkExport(BaseModel):
    weight_format: Literal["real_quantized"]


class QuarkAlgorithm(BaseModel):
    name: Literal["awq", "gptq", "smooth", "autosmoothquant"]  # these leave nothing to do at run time


class QuarkMethod(QuantMethod):
    quant_method: Literal["quark"]
    global_quant_config: QuarkLayer
    layer_quant_config: dict[str, QuarkLayer] | None = None
    layer_type_quant_config: Empty = None
    algo_config: list[QuarkAlgorithm] | QuarkAlgorithm | None = None
    export: QuarkExport
    ignored_layers: list[str] | None = _any_of("exclude")

    def rules(self) -> list[FormatRule]:
        named = [layer.rule(ModuleNames([name])) for name, layer in (self.layer_quant_config or {}).items()]
        return [*named, self.global_quant_config.rule()]

    def is_weight_only(self) -> bool:
        layers = self.global_quant_config, *(self.layer_quant_config or {}).values()
        return not any(
            each.input_tensors for each in layers if each.weight and each.weight.dtype == "fp8_e4m3"
        )


_METHODS = {
    name: method
    for method in QuantMethod.__subclasses__()
    for name in get_args(method.model_fields["quant_method"].annotation)
}


def parse_quantization(stated: object, info: ValidationInfo) -> QuantizationConfig | None:
    """Validates a `quantization_config`. The context, if any, is the family's renames of tensors."""
    if stated is None or isinstance(stated, QuantizationConfig):
        return stated
    name = stated.get("quant_method") if isinstance(stated, dict) else stated
    if not isinstance(name, str) or name not in _METHODS:
        raise ValueError(f"quant_method = {name!r} is not supported")
    return _METHODS[name].model_validate(stated).resolve().renamed(info.context or ())
