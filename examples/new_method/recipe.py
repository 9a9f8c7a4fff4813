"""SFT and then PPO, with one more loss: a comment should pick out its own picture among those of the batch."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional as F

import visp_trl as visp


@dataclass
class Options:
    alignment_weight: float = field(default=0.5, metadata={"help": "Weight of the picture-text alignment loss."})


class Alignment(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.text, self.image = torch.nn.LazyLinear(128), torch.nn.LazyLinear(128)

    def forward(self, rollout: visp.Rollout, outputs: visp.PolicyOutput) -> tuple[torch.Tensor, dict]:
        texts = F.normalize(self.text(outputs.embeddings), dim=-1)  # (prompts, k, 128)
        images = F.normalize(self.image(outputs.image_vector), dim=-1)  # (prompts, 128)
        logits = (texts @ images.T).flatten(0, 1) / 0.1
        owners = torch.arange(len(images), device=logits.device).repeat_interleave(texts.shape[1])
        return F.cross_entropy(logits, owners), {"accuracy": (logits.argmax(1) == owners).float().mean()}


def job(settings: visp.Settings, options: Options) -> None:
    loss = visp.AuxLoss("alignment", Alignment(), options.alignment_weight, needs=["image_vector"], learning_rate=1e-3)
    with visp.open_run(settings, aux_losses=[loss] if options.alignment_weight else []) as run:
        visp.train_reward(run)
        visp.train_sft(run)
        visp.train_ppo(run)
        visp.export_model(run)
        visp.report_model(run)


if __name__ == "__main__":
    visp.run_recipe(job, options=Options)
