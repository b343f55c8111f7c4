"""What the references of mixtures of experts need: their files, and Strata's balancing loss."""

import torch

LEAST_GAP = 3e-5  # between a chosen expert and one that is not; fp32 moves a score by about 1e-6


class NearTieError(Exception):
    """Rounding could decide one of a router's choices either way."""


def as_stored(weights, case):
    """Splits the experts' tensors, unless the case's files hold them fused."""
    if case.fused:
        return weights
    is_mixtral = case.config["model_type"] == "mixtral"
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    modules = {"gate_up_proj": (gate, up), "down_proj": (down,)}
    stored = {}
    for name, weight in weights.items():
        owner, _, last = (name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name).rpartition(".")
        if last not in modules:
            stored[f"{owner}.{last}"] = weight
            continue
        for number, matrix in enumerate(weight):
            for module, rows in zip(modules[last], matrix.chunk(len(modules[last])), strict=True):
                stored[f"{owner}.{number}.{module}.weight"] = rows.clone()
    return stored


def gap_after(count, scores):
    best = scores.sort(descending=True).values
    return (best[:, count - 1] - best[:, count]).min().item() if count < scores.shape[1] else 1.0


def least_gap(router, scores, chosen):
    if not hasattr(router, "e_score_correction_bias"):
        return gap_after(chosen, scores.log())
    groups = (scores + router.e_score_correction_bias).unflatten(1, (router.num_group, -1))
    sums = groups.topk(2).values.sum(-1)
    kept = sums.topk(router.topk_group).indices
    candidates = groups[torch.arange(len(groups))[:, None], kept].flatten(1)
    return min(gap_after(router.topk_group, sums), gap_after(chosen, candidates))


class Routers:
    """Records what a model's routers do. Outside autocast, it raises NearTieError at a near tie."""

    def __init__(self, model):
        self.calls = {module: [] for module in model.modules() if type(module).__name__.endswith("Router")}
        self.frequencies = {}
        self.hooks = [router.register_forward_hook(self.record) for router in self.calls]

    def record(self, router, _inputs, outputs):
        scores, _, chosen = outputs  # Gemma 4's gives probabilities, and the others logits
        if hasattr(router, "e_score_correction_bias"):
            scores = scores.float().sigmoid()
        elif not hasattr(router, "per_expert_scale"):
            scores = scores.float().softmax(-1)
        if not torch.is_autocast_enabled("cpu") and least_gap(router, scores, chosen.shape[1]) < LEAST_GAP:
            raise NearTieError
        self.calls[router].append((scores / scores.sum(-1, keepdim=True), chosen))

    def end_step(self, bias_rate):
        """Gives the balancing loss of the tokens since the last call."""
        terms = []
        for router, calls in self.calls.items():
            probabilities, chosen = (torch.cat(each) for each in zip(*calls, strict=True))
            tokens, experts = probabilities.shape
            even = torch.full([experts], chosen.shape[1] / experts)
            terms.append(experts * (self.frequencies.get(router, even) * probabilities.mean(0)).sum())
            counts = chosen.flatten().bincount(minlength=experts)
            self.frequencies[router] = counts / tokens
            if bias_rate:
                router.e_score_correction_bias += bias_rate * (chosen.numel() - experts * counts).sign()
            calls.clear()
        return torch.stack(terms).mean()

    def detach(self):
        for hook in self.hooks:
            hook.remove()
