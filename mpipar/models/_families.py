"""Chooses the class for a pretrained model."""

from mpipar._tensor.mesh import ProcessMesh
from mpipar.io._together import PathLike, together
from mpipar.models._config import CONFIG, check_fields, one_of, read_fields
from mpipar.models._gpt import GPT
from mpipar.models._llama import Llama
from mpipar.models._llama_files import ARCHITECTURES

_CLASSES: dict[str, type[GPT] | type[Llama]] = {"gpt2": GPT, **dict.fromkeys(ARCHITECTURES, Llama)}


def from_pretrained(
    name_or_folder: PathLike, mesh: ProcessMesh | None = None, *, dropout: float | None = None
) -> GPT | Llama:
    """`GPT.from_pretrained` or `Llama.from_pretrained`, as the `model_type` in the model's config.json says."""
    fields = read_fields(name_or_folder)
    with together(f"check {CONFIG}"):
        check_fields(name_or_folder, fields, {"model_type": one_of(*_CLASSES)}, "mpipar")
    return _CLASSES[fields.get("model_type", "gpt2")].from_pretrained(name_or_folder, mesh, dropout=dropout)
