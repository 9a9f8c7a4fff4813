"""SFT and then PPO, with one more loss: a comment should pick out its own picture among those of the batch."""

from dataclasses import dataclass, field

import torch
from torch.nn import functional as F

from visp_trl import AuxLoss, export_model, open_run, report_model, run_recipe, train_ppo, train_reward, train_sft


@dataclass
class Options:
    alignment_weight: float = field(default=0.5, metadata={"help": "Weight of the picture-text alignment loss."})


class Alignment(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.image = torch.nn.LazyLinear(128), torch.nn.LazyLinear(128)

    def forward(self, rollout, outputs):
        texts = F.normalize(self.text(outputs.embeddings), dim=-1)  # (prompts, k, 128)
        images = F.normalize(self.image(outputs.image_vector), dim=-1)  # (prompts, 128)
        logits = (texts @ images.T).flatten(0, 1) / 0.1
        owners = torch.arange(len(images), device=logits.device).repeat_interleave(texts.shape[1])
        return F.cross_entropy(logits, owners), {"accuracy": (logits.argmax(1) == owners).float().mean()}


def job(settings, options):
    loss = AuxLoss("alignment", Alignment(), options.alignment_weight, needs=["image_vector"], learning_rate=1e-3)
    with open_run(settings, aux_losses=[loss] if options.alignment_weight else []) as run:
        train_reward(run)
        train_sft(run)
        train_ppo(run)
        export_model(run)
        report_model(run)


if __name__ == "__main__":
    run_recipe(job, options=Options)
