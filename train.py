"""Train a GPT, or fine-tune a language model, on any number of ranks: mpirun -n 8 python train.py

Every rank runs this whole program. `--help` lists its flags.
"""

from argparse import Namespace

import mpipar as mp
from mpipar.train import (
    Checkpoints,
    Progress,
    choose_layout,
    export,
    held_out_scorer,
    load_pretrained,
    load_tokenizer,
    main,
    mesh_sizes,
    rate_schedule,
    windows,
)


def train(args: Namespace) -> None:
    """Train as the flags say, then print the held-out loss and a sample."""
    # Arrange the ranks along three axes: pipeline (pp), data (dp) and tensor (tp) parallelism.
    mesh = mp.make_mesh(**mesh_sizes(args))
    checkpoints = Checkpoints(args)
    tokenizer = load_tokenizer(args)
    training, held_out = windows(args, tokenizer)

    # Given a mesh, a model calls mp.parallelize to split its matrices over tp and its blocks over pp.
    mp.random.seed(args.seed)
    if args.pretrained:
        model = load_pretrained(args, tokenizer, mesh)
    else:
        sizes = args.sequence, args.width, args.layers, args.heads
        model = mp.models.GPT(tokenizer.vocab_size, *sizes, args.dropout, mesh)
    if args.lora:
        mp.nn.lora(model, "blocks.*.*", args.lora, alpha=2 * args.lora)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    # The step is written for one process. mpipar adds the communication and compiles it.
    def loss_of(rows: mp.Tensor) -> mp.Tensor:
        with mp.autocast(mp.bfloat16, enabled=args.bf16):
            return mp.cross_entropy(model(rows[:, :-1]), rows[:, 1:])

    in_pieces = mp.microbatch(loss_of, args.micro_batches, combine="mean", schedule=args.schedule, split="strided")

    # A batch is one global tensor, whose rows are split over dp. ZeRO splits the optimizer's state over dp too and,
    # at stage 3, the parameters. With --auto, mp.autoshard chooses all that instead.
    placements, shard_over = [mp.Replicate(), mp.Shard(0), mp.Replicate()], "dp" if args.zero else None
    if args.zero == 3:
        mp.shard_parameters(model, "dp")
    if args.auto:
        choice = choose_layout(args, model, loss_of, in_pieces, training[: args.batch])
        mesh, placements, shard_over, in_pieces = choice.mesh, choice.placements, choice.shard_over, choice.loss_fn
    loader = mp.io.DataLoader(training, args.batch, mesh, placements, shuffle=True, seed=args.seed, drop_last=True)
    optimizer = mp.optim.AdamW(trained, args.lr, shard_over=shard_over)
    rate = rate_schedule(args)

    @mp.jit
    def step(rows: mp.Tensor) -> mp.Tensor:
        loss = in_pieces(rows)
        loss.backward()
        mp.optim.clip_grad_norm(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    if args.plan:
        plan = step.plan(next(iter(loader)))
        return mp.print(plan) if args.plan == "-" else plan.save(args.plan)

    # A checkpoint of this state resumes on any mesh and any number of ranks.
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    done = checkpoints.resume(state)
    held_out_loss = held_out_scorer(model, loss_of, held_out, args.batch, mesh, placements)

    with Progress(args, model, mesh, done, held_out_loss) as progress:
        for number, rows in progress.steps(loader.forever()):
            optimizer.lr = rate(number - 1)
            loss = step(rows)
            progress.record(number, loss.item())
            checkpoints.save_if_due(number, state)
            if checkpoints.stopping:
                break
    if args.export and not checkpoints.stopping:
        export(args, model, tokenizer)
    progress.print_summary(tokenizer)


if __name__ == "__main__":
    main(train)
