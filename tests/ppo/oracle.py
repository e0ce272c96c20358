"""PPO as a plain loop over single, unpadded samples. It shares no code with the package."""

import numpy as np
import torch

from . import kit


def tokens_of(model, query, response, temperature=1.0, side_inputs=False):
    """The log-probability of each response token, and the value before it."""
    ids = torch.cat([query, response])[None].to(model.pretrained_model.device)
    extra = kit.streams(ids) if side_inputs else {}
    output = model.pretrained_model(input_ids=ids, attention_mask=ids * 0 + 1, output_hidden_states=True, **extra)
    span = slice(len(query) - 1, -1)
    log_p = (output.logits[0, span] / temperature).log_softmax(-1)
    return log_p[range(len(response)), response], model.v_head.summary(output.hidden_states[-1][0, span])[:, 0]


def whitened(rows, masks):
    kept = torch.cat([row[mask] for row, mask in zip(rows, masks, strict=True)])
    return [(row - kept.mean()) / (kept.var() + 1e-8).sqrt() for row in rows], kept.mean()


class Oracle:
    """Plays every rank in turn: advantages are whitened on each, and the ranks' losses are averaged."""

    def __init__(self, model, reference, config):
        self.model, self.reference, self.config = model.eval(), reference.eval(), config
        self.trained = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.SGD(self.trained, lr=0.05)
        self.random = np.random.RandomState(config.seed)
        self.kl_coef = config.init_kl_coef
        self.seen_scores = []
        self.last_moves = []  # by rank, in the last mini-batch of each epoch
        self.ratios = []  # by rank, in each mini-batch

    def step(self, ranks):
        """`ranks` holds each rank's keywords for `step`. Returns the mean KL."""
        c = self.config
        scores = [score for batch in ranks for score in batch["scores"]]
        self.seen_scores = scores if c.score_scaling == "batch" else self.seen_scores + scores
        prepared = [self._prepare(batch) for batch in ranks]
        for _ in range(c.ppo_epochs):
            for window in self.random.permutation(c.batch_size).reshape(-1, c.backward_batch_size):
                self.optimizer.zero_grad()
                for rows in window.reshape(-1, c.mini_batch_size):
                    losses, moves, ratios = zip(*(self._loss([own[r] for r in rows]) for own in prepared), strict=True)
                    self.ratios.append(ratios)
                    if max(ratios) <= c.ratio_threshold:
                        (sum(losses) / len(ranks) / c.gradient_accumulation_steps).backward()
                if c.max_grad_norm:
                    torch.nn.utils.clip_grad_norm_(self.trained, c.max_grad_norm)
                self.optimizer.step()
            self.last_moves.append(moves)
            if c.early_stopping and np.mean(moves) > 1.5 * c.target_kl:
                break
        kl = np.mean([sample["kl"] for own in prepared for sample in own])
        self.kl_coef *= 1 + np.clip(kl / c.target - 1, -0.2, 0.2) * len(scores) / c.horizon
        return kl

    def _run(self, model, sample):
        return tokens_of(model, *sample["pair"], self.config.temperature, bool(self.config.token_input_padding))

    @torch.no_grad()
    def _prepare(self, batch):
        c, own = self.config, []
        for index, pair in enumerate(zip(batch["queries"], batch["responses"], strict=True)):
            mask = batch["response_masks"][index].bool() if "response_masks" in batch else pair[1] >= 0
            sample = {"pair": pair, "mask": mask}
            logp, value = self._run(self.model, sample)
            kl = (logp - self._run(self.reference, sample)[0]) * mask
            score = batch["scores"][index]
            if c.use_score_scaling:
                score = (score - np.mean(self.seen_scores) * c.use_score_norm) / np.std(self.seen_scores, ddof=1)
            reward = -self.kl_coef * kl
            reward[mask.nonzero()[-1:]] += float(score)
            own.append(sample | {"logp": logp, "value": value * mask, "reward": reward, "kl": float(kl.sum())})
        masks = [sample["mask"] for sample in own]
        if c.whiten_rewards:
            rewards, mean = whitened([sample["reward"] for sample in own], masks)
            for sample, reward in zip(own, rewards, strict=True):
                sample["reward"] = (reward + mean) * sample["mask"]
        for sample in own:
            value, lam = [*sample["value"] * c.use_critic, 0.0], c.lam if c.use_critic else 1
            errors = [reward + c.gamma * value[t + 1] - value[t] for t, reward in enumerate(sample["reward"])]
            sums = [sum((c.gamma * lam) ** k * e for k, e in enumerate(errors[t:])) for t in range(len(errors))]
            sample["advantage"] = torch.tensor(sums)
            sample["return"] = sample["advantage"] + sample["value"]
        for sample, advantage in zip(own, whitened([sample["advantage"] for sample in own], masks)[0], strict=True):
            sample["advantage"] = advantage
        return own

    def _loss(self, rows):
        c = self.config
        mask = torch.cat([row["mask"] for row in rows])
        logp, value = (torch.cat(each)[mask] for each in zip(*(self._run(self.model, r) for r in rows), strict=True))
        old, old_value, advantage, target = (
            torch.cat([row[key] for row in rows])[mask] for key in ("logp", "value", "advantage", "return")
        )
        ratio = (logp - old).exp()
        policy = -torch.min(ratio * advantage, ratio.clamp(1 - c.cliprange, 1 + c.cliprange) * advantage).mean()
        near = old_value + (value - old_value).clamp(-c.cliprange_value, c.cliprange_value)
        error = torch.max((value - target) ** 2, (near - target) ** 2).mean() / 2
        return policy + c.use_critic * c.vf_coef * error, (old - logp).mean().item(), ratio.mean().item()
