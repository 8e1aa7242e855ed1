"""The schemes of --quantize, each as compressed-tensors names and describes it."""

from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.model import Config

KEEP = "keep"
ENDLESS = 1 << 30  # a side that no matrix outgrows
GROUPS = (128, 64, 32)  # the sizes that Marlin takes


class Grid(NamedTuple):
    """The levels that codes stand for. `constants` are as `kernels.formulas.encoders` has them."""

    kind: str
    bits: int
    constants: tuple[int, int, int, int]


def integers(bits: int, low: int, offset: int = 0) -> Grid:
    return Grid("int", bits, (0, low, low + (1 << bits) - 1, offset))


E4M3 = Grid("float", 8, (3, 127 - 6, 0x43E00000, 7))
E5M2 = Grid("float", 8, (2, 127 - 14, 0x47600000, 7))
E2M1 = Grid("float", 4, (1, 127, 0x40C00000, 3))


class Scheme(NamedTuple):
    """Each `block` of outputs and inputs has a scale, from the formula `scale`.

    Scales have the model's type unless there is a `scale_dtype`. The largest magnitude of a block
    becomes the level `top`. `inputs` says how activations are quantized as the model runs.
    """

    format: str
    grid: Grid
    codes: DType
    block: tuple[int, int]
    top: float = 0
    inputs: Config | None = None
    scale: str = "float_scale"
    scale_dtype: DType | None = None

    @property
    def is_packed(self) -> bool:
        return "pack" in self.format

    @property
    def has_global_scale(self) -> bool:
        return self.scale_dtype is DType.F8_E4M3

    def variants(self) -> list["Scheme"]:
        """Integers take a smaller group where a model's widths call for one."""
        sizes = GROUPS if self.codes is DType.I32 else self.block[1:]
        return [self._replace(block=(self.block[0], size)) for size in sizes]

    def settings(self, ignore: list[str]) -> Config:
        """For the config."""
        (height, width), (kind, bits, _) = self.block, self.grid
        shared: Config = {"num_bits": bits, "type": kind, "symmetric": True}
        weights = shared | {"dynamic": False, "strategy": "channel"}
        if height > 1:
            weights |= {"strategy": "block", "block_structure": [height, width]}
        elif width != ENDLESS:
            weights |= {
                "strategy": "tensor_" * self.has_global_scale + "group",
                "group_size": width,
            }
        if self.scale_dtype:
            weights["scale_dtype"] = f"torch.{self.scale_dtype.label}"
        inputs = self.inputs and shared | {"dynamic": True} | self.inputs
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": self.format,
            "config_groups": {"group_0": group},
            "ignore": ignore,
        }


ROW, BY_TOKEN = (1, ENDLESS), {"strategy": "token"}
BY_GROUP = {"strategy": "group", "group_size": 128}
SCHEMES = {
    "fp8": Scheme("float-quantized", E4M3, DType.F8_E4M3, ROW, 448, BY_TOKEN),
    "fp8-block": Scheme("float-quantized", E4M3, DType.F8_E4M3, (128, 128), 448, BY_GROUP),
    "w8a8": Scheme("int-quantized", integers(8, -128), DType.I8, ROW, 127.5, BY_TOKEN),
    "w8a16": Scheme("pack-quantized", integers(8, -128, 128), DType.I32, (1, 128), 127.5),
    "w4a16": Scheme("pack-quantized", integers(4, -8, 8), DType.I32, (1, 128), 7.5),
    "mxfp4": Scheme(
        "mxfp4-pack-quantized", E2M1, DType.U8, (1, 32), scale="mxfp4_scale", scale_dtype=DType.U8
    ),
    "nvfp4": Scheme(
        "nvfp4-pack-quantized", E2M1, DType.U8, (1, 16), scale="nvfp4_scale",
        scale_dtype=DType.F8_E4M3,
    ),
}  # fmt: skip
