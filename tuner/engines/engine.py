"""The engines as far as they can be known without importing them: which tables they read, and from where."""

import importlib
import importlib.util
import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from veritune.storage.errors import InputError
from veritune.storage.formats import files
from veritune.storage.formats.tables import VERSION_FOLDER, TableName
from veritune.storage.values import Config, Value
from veritune.storage.wording import listing, shown
from veritune.tuner.engines.layers import FP8, INT4_WEIGHTS, INT8, Layer, joined
from veritune.tuner.engines.models import ModelConfig

if TYPE_CHECKING:
    from veritune import Kernel


class Engine(ABC):
    """A serving engine.

    Attributes:
        name: That of its package, and of the module here that declares its kernels.
        known_to_work: The releases that the tests hold this code to.
        variable: It names a folder of mixture-of-experts tables. Dense tables have no such variable.
        folders: Where its package has the tables of each kind.
        names_triton_in: The kinds of table that have Triton's version among their keys.
        int4_packing: How many of an int4 layer's N count as one in its table's name.
    """

    name: str
    title: str
    known_to_work: str
    variable: str
    folders: Mapping[str, str]
    names_triton_in: tuple[str, ...] = ()
    int4_packing = 1

    @abstractmethod
    def name_sizes(self, layer: Layer) -> dict[str, Value]:
        """The sizes by which the engine names a layer's table, where they are not the layer's own."""

    @abstractmethod
    def reads_down_table(self, layer: Layer, dtype: str, device: str) -> bool:
        """Whether the second product can have a config of its own."""

    def fuses_shared_expert(self, model: ModelConfig) -> bool:
        """Whether, with its usual settings, the engine runs the shared expert as one of the others."""
        return False

    def row(self, up: Config, down: Config | None) -> Config:
        """The row that the engine launches, given those of its two tables."""
        return joined(up, down)

    def keep_own_tables(self, out: Path) -> None:  # noqa: B027
        """Makes sure that the engine still finds its own tables when its variable names `out`."""

    def table_name(self, layer: Layer, device: str, *, down: bool = False) -> TableName:
        n = layer.N // self.int4_packing if layer.quant == INT4_WEIGHTS else layer.N
        sizes = {"N": n, "quant": layer.quant, "down": down}
        sizes |= {"E": layer.E} if layer.E else {"K": layer.K}
        sizes |= {"block_n": layer.block_n, "block_k": layer.block_k} if layer.block_n else {}
        return TableName(layer.kind, device, sizes | self.name_sizes(layer))

    def kernel(self, kind: str) -> "Kernel":
        """Imports the engine, which takes seconds."""
        self.own_folder(kind)
        module = importlib.import_module(f"{__package__}.{self.name}")
        return getattr(module, f"{self.name}_{kind}")  # type: ignore[no-any-return]

    @property
    def package(self) -> Path | None:
        spec = importlib.util.find_spec(self.name)
        return Path(spec.origin).parent if spec and spec.origin else None

    def own_folder(self, kind: str) -> Path:
        if self.package is None:
            raise self.unusable("is not installed")
        return self.package / self.folders[kind]

    def find(self, name: TableName, folder: Path, triton_version: str) -> Path | None:
        """A table in a folder. Like SGLang, it falls back on that of the newest other Triton."""
        file = name.path(self.name, triton_version)
        others = [path for path in folder.glob("configs/*") if VERSION_FOLDER.fullmatch(path.name)]
        others.sort(key=lambda path: [int(number) for number in re.findall(r"\d+", path.name)], reverse=True)
        places = [folder / file, *(other / file.name for other in (*others, folder))]
        return next(filter(Path.is_file, places), None)

    def usage(self, kind: str, out: Path) -> str:
        """How to have the engine read the tables of one kind in `out`."""
        if kind == "moe":
            return f"Start {self.title} with {self.variable}={shlex.quote(str(out.resolve()))}"
        return (
            f"{self.title} reads dense tables only from its own {self.folders[kind]}. "
            "Run this command again with --install to copy them there."
        )

    def install(self, table: Path) -> Path:
        """Copies a dense table into the engine's package. The one that was there first is kept beside it."""
        target = self.own_folder("gemm") / table.name
        backup = target.with_suffix(".json.orig")
        with files.reported("write"):
            if target.exists() and not backup.exists() and target.read_bytes() != table.read_bytes():
                shutil.copyfile(target, backup)
            # A new file, because an installer may have linked the old one to its cache.
            with files.replacing(target) as file:
                file.write(table.read_bytes())
        return target

    def unusable(self, why: str) -> InputError:
        return InputError(f"{self.title} {why}. veritune is known to work with {self.known_to_work}.")


class Vllm(Engine):
    """vLLM, which looks in its variable's folder first, and then in its own."""

    name, title, known_to_work, variable = "vllm", "vLLM", "vllm 0.36", "VLLM_TUNED_CONFIG_FOLDER"
    names_triton_in = ("moe",)
    folders = {  # noqa: RUF012
        "moe": "model_executor/layers/fused_moe/configs",
        "gemm": "model_executor/layers/quantization/utils/configs",
    }

    def name_sizes(self, layer: Layer) -> dict[str, Value]:
        return {"quant": None} if layer.quant == INT8 else {}

    def reads_down_table(self, layer: Layer, dtype: str, device: str) -> bool:
        """It does so only to read the second product's input through TMA, for such layers on Hopper."""
        is_hopper = re.search(r"\bG?H(100|200|800|20)\b", device.replace("_", " "), re.IGNORECASE)
        has_blocks = (layer.quant, layer.block_shape, dtype) == (FP8, [128, 128], "bfloat16")
        return bool(is_hopper and has_blocks and layer.E and layer.ep == 1 and layer.K >= 4096)


class Sglang(Engine):
    """SGLang, which looks in its variable's folder in place of its own."""

    name, title, known_to_work, variable = "sglang", "SGLang", "sglang 1.0", "SGLANG_MOE_CONFIG_DIR"
    folders = {"moe": "srt/layers/moe/moe_runner/triton_utils", "gemm": "kernels/ops/gemm/configs"}  # noqa: RUF012
    int4_packing = 2  # It takes N from the weights, two to a byte.
    # The architectures that fuse a shared expert, by how their names start. Those that run on its DeepSeek-V3
    # code do so only at that model's size.
    _FUSING = (
        "Glm4MoeFor",
        "Glm4MoeLite",
        "Glm4vMoe",
        "Glm5Next",
        "Qwen3Next",
        "MiniMaxM3",
        "BailingMoeV3For",
        "MiniCPM5For",
    )
    _FUSING_256 = ("DeepseekV3For", "GlmMoeDsa", "Dots3NoteFor")

    def name_sizes(self, layer: Layer) -> dict[str, Value]:
        return {"per_channel_quant": layer.per_channel_quant and layer.quantises_tokens}

    def reads_down_table(self, layer: Layer, dtype: str, device: str) -> bool:
        return bool(layer.E)

    def fuses_shared_expert(self, model: ModelConfig) -> bool:
        if model.architecture.startswith(self._FUSING_256):
            return model.has_one_shared_expert and model.experts == 256 and not model.is_compressed_int4
        return model.architecture.startswith(self._FUSING) and model.has_one_shared_expert

    def row(self, up: Config, down: Config | None) -> Config:
        return joined(up, down or up)

    def keep_own_tables(self, out: Path) -> None:
        own = self.own_folder("moe")
        with files.reported("write"):
            for table in own.glob("configs/triton_*/*.json"):
                if not (copy := out / table.relative_to(own)).exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(table, copy)

    def usage(self, kind: str, out: Path) -> str:
        copied = "\nThat hides SGLang's own tables, so the folder has copies of them."
        return super().usage(kind, out) + (copied if kind == "moe" else "")


VLLM, SGLANG = ENGINES = Vllm(), Sglang()


def engine_named(name: str | None) -> Engine:
    """With no name, the one that is installed."""
    names = " or ".join(engine.name for engine in ENGINES)
    if name is None:
        installed = [engine for engine in ENGINES if engine.package]
        if len(installed) != 1:
            found = listing(engine.title for engine in installed) if installed else "no engine"
            raise InputError(f"Give --engine {names}: this environment has {found}.")
        return installed[0]
    for engine in ENGINES:
        if engine.name == str(name).lower():
            return engine
    raise InputError(f"--engine is {names}, not {shown(name)}.")
