import ast
import gzip
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from jobs import MPIRUN, ROOT, job_environment, run_job

import mpipar as mp
from mpipar import train as script

TRAIN = ROOT / "train.py"
SMALL = ["--width", 16, "--heads", 2, "--sequence", 8, "--batch", 8, "--dropout", 0.1, "--lr", 0.006]
TEXT = "".join(f"Line {n} says that {n} × {n} is {n * n}.\n" for n in range(200))


def lines_of(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def train(ranks, folder, *flags):
    job = run_job(ranks, TRAIN, *SMALL, "--steps", 20, "--log", "log", *flags, cwd=folder)
    assert job.returncode == 0, job.stderr
    return job.stdout


def assert_same_run(log, expected):
    assert lines_of(log) == [pytest.approx(line, rel=1e-3) for line in expected]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train")
    (folder / "plain.txt").write_text(TEXT, "utf-8")
    (folder / "windows.gz").write_bytes(gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")))
    return folder


@pytest.fixture(scope="module")
def one_rank(folder):
    output = train(1, folder, "--data", "plain.txt", "--checkpoint", "finished", "--profile", "trace.json")
    lines = lines_of(folder / "log")
    assert [line["step"] for line in lines] == list(range(1, 21)) and "Sample: The" in output
    assert lines[-1]["held_out_loss"] < lines[0]["loss"] - 0.3
    assert json.loads((folder / "trace.json").read_text())["traceEvents"]
    return lines


def test_ten_steps_on_8_ranks_and_ten_on_3_are_the_twenty_of_one(folder, one_rank):
    output = train(8, folder, "--data", "windows.gz", "--zero", "--checkpoint", "half", "--stop-after", 10)
    assert output.count("dp=4, tp=2") == 1 and output.splitlines()[-1].startswith("Stopped at step 10 ")
    assert_same_run(folder / "log", one_rank[:10])
    train(3, folder, "--data", "plain.txt", "--zero", "--checkpoint", "half", "--resume")
    assert_same_run(folder / "log", one_rank)


def test_runs_that_choose_their_own_layouts_go_on_from_each_other(folder, one_rank):
    mp.Machine(host_latency=1e-9, message_seconds=1e-9, flops_per_second=1e8).save(folder / "machine.json")
    flags = "--data", "plain.txt", "--auto", "--machine", "machine.json", "--checkpoint", "automatic"
    outputs = train(2, folder, *flags, "--stop-after", 10), train(3, folder, *flags, "--resume", "--memory", "1MiB")
    assert [output.count(" chosen\n") for output in outputs] == [1, 1]
    assert_same_run(folder / "log", one_rank)


@pytest.mark.parametrize("flags", ["--tp 2 --schedule 1f1b", "--dp 2 --schedule zero_bubble --zero 3"])
@pytest.mark.slow
def test_a_pipeline_gives_the_losses_of_one_rank(folder, one_rank, flags):
    train(4, folder, "--data", "plain.txt", "--pp", 2, *flags.split())
    assert_same_run(folder / "log", one_rank)


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM])
def test_a_signal_to_one_rank_saves_and_stops_them_all(tmp_path, number):
    with_pid = f'echo $$ >> pids; exec "{sys.executable}" "$@"'
    flags = [TRAIN, *SMALL, "--steps", 10**6, "--log", "log", "--checkpoint", "run"]
    command = ["timeout", "-k", 5, 180, MPIRUN, "-n", 2, "sh", "-c", with_pid, "sh", *flags]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=tmp_path, env=job_environment(), **pipes) as job:
        while job.poll() is None and not ((tmp_path / "log").exists() and (tmp_path / "log").stat().st_size):
            time.sleep(0.05)
        os.kill(int((tmp_path / "pids").read_text().split()[-1]), number)
        output = job.communicate()[0]
    step = mp.load(tmp_path / "run", {}, strict=False)["step"]
    assert job.returncode == 0 and f"Stopped at step {step} " in output and len(lines_of(tmp_path / "log")) == step


def test_fine_tuning_uses_the_tokenizer_of_the_model(folder):
    tokenizers = pytest.importorskip("tokenizers", reason="needs the extra `hub`")
    words = {word: index for index, word in enumerate(sorted({"The", *TEXT.split()}))}
    description = json.loads(tokenizers.Tokenizer(tokenizers.models.BPE()).to_str())
    description["model"] = {"type": "WordLevel", "vocab": words, "unk_token": "The"}
    description["pre_tokenizer"] = {"type": "WhitespaceSplit"}
    mp.models.GPT(len(words), 16, 8, 1, 2).save_pretrained(folder / "words")
    (folder / "words" / "tokenizer.json").write_text(json.dumps(description))
    output = train(2, folder, "--data", "plain.txt", "--pretrained", "words", "--tp", 2, "--lr", 0.01)
    before = float(output.split("held-out loss ")[1].split()[0])
    assert lines_of(folder / "log")[-1]["held_out_loss"] < before - 0.3
    sample = output.split("Sample: ")[1].split()
    assert len(sample) == 41 and set(sample) <= set(words)


@pytest.mark.slow
def test_a_short_run_of_the_default_model_does_not_magnify_rounding(tmp_path):
    for pieces in 1, 2:
        job = run_job(1, TRAIN, "--steps", 20, "--micro-batches", pieces, "--log", pieces, cwd=tmp_path)
        assert job.returncode == 0, job.stderr
    whole, halves = ([line["loss"] for line in lines_of(tmp_path / name)] for name in "12")
    assert whole == pytest.approx(halves, rel=1e-4)


def test_a_mistake_is_one_line_however_many_ranks(folder):
    job = run_job(3, "-m", "mpipar.train", "--tp", 2, cwd=folder)
    ours = [line for line in (job.stdout + job.stderr).splitlines() if line.startswith(("error", "Traceback"))]
    assert job.returncode != 0 and len(ours) == 1 and "needs a multiple of 2 ranks" in ours[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dp 2", "needs a multiple of 2 ranks"),
        ("--steps 0", "--steps: needs a whole number"),
        ("--schedule fast", "no schedule 'fast'"),
        ("--micro-batches 9", "8 rows cannot make 9 micro-batches"),
        ("--data absent.txt", "cannot read absent.txt"),
        ("--data plain.txt --sequence 5000", "plain.txt is too short"),
        ("--data plain.txt --log ./plain.txt", "the same file"),
        ("--auto --pp 1 --zero", "leave out --pp and --zero"),
        ("--memory 1GiB", "add --auto"),
        ("--auto --machine absent", "cannot read absent"),
        ("--lora 2", "add --pretrained"),
        ("--field text", "add --data"),
        ("--data plain.txt --field text", "plain.txt, line 1 is not JSON"),
        ("--data . --log log", "log is inside --data"),
        ("--export plain.txt/model", "plain.txt is no writable folder"),
        ("--pretrained . --export .", "would overwrite"),
        ("--resume", "need --checkpoint"),
        ("--checkpoint absent --resume", "cannot read absent"),
        ("--checkpoint absent/run", "folder is missing"),
        ("--checkpoint finished", "finished exists; go on with --resume"),
        ("--checkpoint finished --resume --heads 4", "--heads 2 --sequence 8, not .* --heads 4"),
        ("--checkpoint finished --resume", "use the same data"),
    ],
)
def test_mistakes_are_refused_before_training(folder, one_rank, flags, message, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, SMALL), *flags.split()])
    with mp.io.StopSignal(), pytest.raises(mp.Error, match=message):  # leaving it restores pytest's handlers
        script.train(script.arguments())


def test_a_batch_of_one_row_needs_no_flag_for_micro_batches(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--auto", "--batch", "1"])
    assert script.arguments().micro_batches == 1


@pytest.mark.quick
def test_plan_prints_a_step_for_any_world_and_trains_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", *map(str, SMALL), "--log", "log", "--plan"])
    with mp.dry_run(16):
        script.train(script.arguments())
    assert capsys.readouterr().out.startswith("Plan for rank 0 of 16") and os.listdir() == []


@pytest.mark.quick
def test_train_py_uses_only_public_names():
    """import-linter sees the package, but not a script outside it."""
    nodes = list(ast.walk(ast.parse(TRAIN.read_text())))
    names = [getattr(node, field, None) or "" for node in nodes for field in ("module", "name", "attr")]
    assert "mpipar.train" in names and "jit" in names
    assert [name for name in names if name.startswith("_") or "._" in name] == []


def test_the_module_runs_train_py_and_plans_name_its_lines(tmp_path):
    job = run_job(2, "-m", "mpipar.train", *SMALL, "--plan", cwd=tmp_path)
    line = next(n for n, text in enumerate(TRAIN.read_text().splitlines(), 1) if "loss.backward()" in text)
    assert job.returncode == 0 and f"train.py:{line}" in job.stdout, job.stdout + job.stderr
