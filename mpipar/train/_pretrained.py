"""The model that a run starts from, and the one that it hands on."""

from argparse import Namespace

import mpipar as mp
from mpipar.train._flags import require


def load_pretrained(
    args: Namespace, tokenizer: mp.io.Tokenizer, mesh: mp.ProcessMesh
) -> mp.models.GPT | mp.models.Llama:
    """The model of `--pretrained`, in train mode."""
    model = mp.models.from_pretrained(args.pretrained, mesh, dropout=args.dropout)
    sizes = f"{args.tokenizer} has {tokenizer.vocab_size} tokens, and {args.pretrained} only {model.vocab_size}"
    require(not args.tokenizer or tokenizer.vocab_size <= model.vocab_size, f"{sizes}; use the model's own tokenizer")
    return model.train()


def export(args: Namespace, model: mp.models.GPT | mp.models.Llama, tokenizer: mp.io.Tokenizer) -> None:
    """Write the folder of `--export`. The adapters of `--lora` are first merged into the model's weights."""
    if args.lora:
        mp.nn.merge_lora(model)
    model.save_pretrained(args.export)
    if args.tokenizer or args.pretrained:
        tokenizer.save_pretrained(args.export)
    mp.print(f"Exported to {args.export}")
