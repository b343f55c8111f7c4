"""Remakes the files in this folder, or only those of the cases named as arguments, with
`transformers` and `torch.optim.AdamW`, in fp32.

rows.jsonl          pre-tokenized rows; step s (from 0) trains on rows 4s to 4s + 3
CASE/rows.jsonl     the same, for a case that needs longer ones
CASE/model/         the initial model
CASE/final/         its weights after ten steps
CASE/expected.json  loss, grad_norm (before clipping) and lr of each step; and of the initial model,
                    eval_loss over all rows and the greedy ids that follow the first row's first five;
                    and bf16_error, PyTorch's own largest relative errors when it runs the same in bf16;
                    with experts, router_loss of each step, and train, the job's keys for routers
"""

import copy
import fnmatch
import functools
import itertools
import json
import random
import shutil
import sys
from pathlib import Path

import torch
import transformers
from cases import CASES, VOCABULARY
from experts import NearTieError, Routers, as_stored
from safetensors.torch import save_file

FOLDER = Path(__file__).parent
STEPS, BATCH, LONGEST_ROW = 10, 4, 24
# GPT-2's key bias has a gradient of exactly zero, so Adam moves it by LR * rounding noise / EPS. This EPS
# keeps that noise out of the references.
LR, BETAS, EPS, DECAY, CLIP, WARMUP_STEPS = 1e-3, (0.9, 0.95), 1e-5, 0.1, 1.0, 2
PROMPT_TOKENS, GREEDY_TOKENS = 5, 8
LEAST_EFFECT = 2e-4  # of a mistake on the loss: twenty times the tests' tolerance


def make_rows(longest=0):
    chance = random.Random(0)
    rows = []
    for number in range(STEPS * BATCH):
        length = {0: LONGEST_ROW, 6: 2}.get(number, chance.randint(4, LONGEST_ROW))
        if longest and number % BATCH == 3:
            length = longest - 2 * number
        ids = [chance.randrange(VOCABULARY) for _ in range(length)]
        rows.append({"input_ids": ids})
        if number % 3 == 1:  # a prompt without loss, and some holes
            rows[-1]["labels"] = [
                -100 if i < length // 3 or (chance.random() < 0.15 and i < length - 1) else token
                for i, token in enumerate(ids)
            ]
    return rows


def random_weights(config, seed, spread=0.3):
    """Large enough that attention is far from uniform, and with no tensor left at zero or one."""
    generator = torch.Generator().manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(make_config(config))
    weights = {}
    for name, initial in stored_tensors(model).items():
        noise = spread * torch.randn(initial.shape, generator=generator)
        is_factor = initial.dim() == 1 and name.endswith(("weight", "layer_scalar", "scale"))
        weights[name] = initial + noise if is_factor else noise
        if name.endswith(("mlp.gate.weight", "router.weight", "router.proj.weight")):
            weights[name] *= 3  # a token's last choice then weighs little, and rounding may change it
        if name.endswith("A_log"):  # from heads that remember hundreds of tokens to ones that forget at once
            weights[name] += torch.linspace(-5, 1, len(noise))
    return weights


def stored_tensors(model):
    stored = ("layer_scalar", "e_score_correction_bias")
    buffers = {name: buffer for name, buffer in model.named_buffers() if name.endswith(stored)}
    return {name: parameter.detach() for name, parameter in model.named_parameters()} | buffers


def write_rows(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_config(keys):
    return transformers.AutoConfig.for_model(**copy.deepcopy(keys))


def write_json(path, value):
    path.write_text(json.dumps(value, indent=2) + "\n")


def save_weights(folder, weights, shards=1):
    folder.mkdir(parents=True)
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    weight_map = {name: files[i * shards // len(weights)] for i, name in enumerate(weights)}
    for file in files:
        save_file(
            {n: w for n, w in weights.items() if weight_map[n] == file}, folder / file, {"format": "pt"}
        )
    metadata = {"total_size": sum(weight.nbytes for weight in weights.values())}
    index = {"metadata": metadata, "weight_map": dict(sorted(weight_map.items()))}
    write_json(folder / "model.safetensors.index.json", index)


def save_initial_model(folder, case, seed):
    dtype = getattr(torch, case.stored)
    weights = {
        name: weight.to(dtype) for name, weight in random_weights(case.config, seed, case.spread).items()
    }
    if case.config["model_type"] == "gpt2":  # like the published files: no prefix, and a stored mask
        weights = {name.removeprefix("transformer."): weight for name, weight in weights.items()}
        positions = case.config["n_positions"]
        for layer in range(case.config["n_layer"]):
            weights[f"h.{layer}.attn.bias"] = torch.ones(1, 1, positions, positions).tril()
    save_weights(folder, as_stored(weights, case), case.shards)
    write_json(folder / "config.json", case.config)


def load(folder, config=None):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=make_config(config) if config else None,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def logits_and_targets(model, rows):
    """Each row runs alone, so there is no padding."""
    logits = [model(torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1] for row in rows]
    targets = [label for row in rows for label in row.get("labels", row["input_ids"])[1:]]
    return torch.cat(logits).float(), torch.tensor(targets)


def mean_loss(model, rows):
    """The sum over all targets, divided by their count."""
    return torch.nn.functional.cross_entropy(*logits_and_targets(model, rows))


@torch.no_grad()
def check_mistakes_show(folder, case, rows):
    def first_losses(model):
        return torch.stack([mean_loss(model, rows[s * BATCH : (s + 1) * BATCH]) for s in range(3)])

    right = first_losses(load(folder))
    for mistake in case.mistakes:
        effect = (first_losses(load(folder, case.config | mistake)) / right - 1).abs().max().item()
        assert effect > LEAST_EFFECT, f"{folder}: {mistake} moves the loss by only {effect}"


@torch.no_grad()
def greedy(model, prompt):
    """Stops early at a near tie, which rounding could decide either way, and before a stop token."""
    stops = torch.tensor(model.config.eos_token_id)
    ids = []
    while len(ids) < GREEDY_TOKENS:
        best = model(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1].topk(2)
        if best.values[0] - best.values[1] < 1e-3 or torch.isin(best.indices[0], stops):
            break
        ids.append(best.indices[0].item())
    assert len(ids) >= 4, ids
    return ids


def train(
    model,
    rows,
    bf16=False,
    must_clip=True,
    batch=BATCH,
    clip=CLIP,
    router_loss=None,
    router_bias_rate=0.0,
    z_loss=0.0,
    no_decay=(),
):
    matrices = {name for name, p in model.named_parameters() if p.dim() >= 2 and not name.endswith("bias")}
    matrices -= {name for pattern in no_decay for name in fnmatch.filter(matrices, pattern)}
    groups = [
        {"params": [p for name, p in model.named_parameters() if name in matrices], "weight_decay": DECAY},
        {"params": [p for name, p in model.named_parameters() if name not in matrices], "weight_decay": 0.0},
    ]
    routers = Routers(model)
    optimizer = torch.optim.AdamW(groups, betas=BETAS, eps=EPS)
    history = {"loss": [], "grad_norm": [], "lr": []}
    model.train()
    for step in range(STEPS):
        lr = LR * min(1, (step + 1) / WARMUP_STEPS)
        for group in optimizer.param_groups:
            group["lr"] = lr
        own_rows = [rows[i % len(rows)] for i in range(step * batch, (step + 1) * batch)]
        if z_loss:
            logits, targets = logits_and_targets(model, own_rows)
            (z_loss * logits[targets >= 0].logsumexp(-1).square().mean()).backward()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = mean_loss(model, own_rows)
        if routers.calls:
            imbalance = routers.end_step(router_bias_rate)
            (loss + (router_loss or model.config.router_aux_loss_coef) * imbalance).backward()
            history.setdefault("router_loss", []).append(imbalance.item())
        else:
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip).item()
        assert norm > clip or not must_clip, "clipping must be active"
        optimizer.step()
        optimizer.zero_grad()
        history["loss"].append(loss.item())
        history["grad_norm"].append(norm)
        history["lr"].append(lr)
    routers.detach()
    return history


def without_near_ties(make, first_seed):
    """Calls `make` with one seed after another, until no router comes near a tie."""
    for seed in itertools.count(first_seed, 1000):
        try:
            return make(seed)
        except NearTieError:
            continue


@torch.no_grad()
def distance(model, other):
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return torch.cat([(a - b).flatten() for a, b in pairs]).norm().item()


def make_case(folder, case, seed):
    shutil.rmtree(folder, ignore_errors=True)
    save_initial_model(folder / "model", case, seed)
    rows = make_rows(case.longest_row)
    if case.longest_row:
        write_rows(folder, rows)
    model = load(folder / "model")
    routers = Routers(model)
    with torch.no_grad():
        initial = {
            "eval_loss": mean_loss(model, rows).item(),
            "greedy": greedy(model, rows[0]["input_ids"][:PROMPT_TOKENS]),
        }
    routers.detach()
    expected = train(model, rows, **case.train) | initial | ({"train": case.train} if case.train else {})
    if routers.calls:  # nor may a router come near a tie in the job of tests/engine/ranks/layouts_test.cpp
        train(load(folder / "model"), rows, batch=12, clip=0.3, **case.train)
    check_mistakes_show(folder / "model", case, rows)
    start, in_bf16 = load(folder / "model"), load(folder / "model")
    rounded = train(in_bf16, rows, bf16=True, **case.train)
    expected["bf16_error"] = {
        key: max(abs(a / b - 1) for a, b in zip(rounded[key], expected[key], strict=True))
        for key in ("loss", "grad_norm")
    } | {"weights": distance(in_bf16, model) / distance(start, model)}
    expected["made_with"] = f"torch {torch.__version__}, transformers {transformers.__version__}"
    write_json(folder / "expected.json", expected)
    save_weights(folder / "final", as_stored(stored_tensors(model), case))
    print(folder.name, seed, expected["loss"][0], expected["grad_norm"][0], expected["bf16_error"])


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    rows = make_rows()
    assert any(CASES["llama2"].config["pad_token_id"] in row["input_ids"][:-1] for row in rows)
    write_rows(FOLDER, rows)
    for seed, (name, case) in enumerate(CASES.items()):
        if sys.argv[1:] and name not in sys.argv:
            continue
        without_near_ties(functools.partial(make_case, FOLDER / name, case), seed)


if __name__ == "__main__":
    main()
