"""Clone the Meta-World example's expert into LeRobot's ACT or Diffusion Policy, and save it.

    python benchmarks/lerobot_policies.py act runs/act

It prints the success rate in a loop like LeRobot's own, in `evaluate`, and on black frames. To be
quick on a CPU, the ResNet-18 keeps its ImageNet weights and sees each frame once.
"""

import argparse
import sys
from pathlib import Path

import torch
import torchvision
from huggingface_hub import hf_hub_download
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.envs.utils import preprocess_observation
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from safetensors.torch import load_file

import adversarial_gym as ag

sys.path.append(str(Path(__file__).parents[1] / "envs"))
from robot_arm import CHUNK, SIZE, CoffeeButton, demonstrate, in_the_dark

IMAGE, STATE = "observation.image", "observation.state"
HORIZON = 12  # Diffusion Policy's starts a step in the past, and is halved twice
SETTINGS = {
    "act": {"chunk_size": CHUNK, "dim_model": 64, "dim_feedforward": 128, "n_heads": 4}
    | {"n_encoder_layers": 1, "use_vae": False, "dropout": 0.0},
    "diffusion": {"horizon": HORIZON, "down_dims": (32, 64), "diffusion_step_embed_dim": 32}
    | {"noise_scheduler_type": "DDIM", "num_inference_steps": 4, "prediction_type": "sample"}
    | {"use_separate_rgb_encoder_per_camera": False},
}
BACKBONES = {"act": "model.backbone", "diffusion": "diffusion.rgb_encoder.backbone"}


class Cached(torch.nn.Module):
    """Stands in for the backbone while the batches hold its features."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, features):
        return {"feature_map": features} if self.kind == "act" else features


def build(kind, lessons):
    config = make_policy_config(
        kind,
        input_features={
            IMAGE: PolicyFeature(FeatureType.VISUAL, (3, SIZE, SIZE)),
            STATE: PolicyFeature(FeatureType.STATE, (4,)),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (4,))},
        n_action_steps=CHUNK,
        pretrained_backbone_weights=None,
        device="cpu",
        **SETTINGS[kind],
    )
    imagenet = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    stats = {IMAGE: {name: torch.tensor(x)[:, None, None] for name, x in imagenet.items()}}
    for key, values in ((STATE, lessons["agent_pos"]), ("action", lessons["action"])):
        flat = values.flatten(0, 1)
        stats[key] = {"mean": flat.mean(0), "std": flat.std(0) + 0.01}
        stats[key] |= {"min": flat.amin(0) - 0.01, "max": flat.amax(0) + 0.01}
    return get_policy_class(kind)(config), *make_pre_post_processors(config, dataset_stats=stats)


def train(kind, policy, pre, lessons, updates):
    resnet, backbone = torchvision.models.resnet18().eval(), policy.get_submodule(BACKBONES[kind])
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    for ours, theirs in zip(backbone.children(), resnet.children(), strict=False):
        ours.load_state_dict(theirs.state_dict())
    frames = policy.config.n_obs_steps
    images = lessons["pixels"][:, -frames:].permute(0, 1, 4, 2, 3) / 255
    data = pre(
        {IMAGE: images, STATE: lessons["agent_pos"][:, -frames:], "action": lessons["action"]}
    )
    with torch.no_grad():
        layers = torch.nn.Sequential(*backbone.children()).eval()
        features = torch.cat([layers(each) for each in data[IMAGE].flatten(0, 1).split(64)])
    data = {
        IMAGE: features.unflatten(0, (-1, frames)),
        STATE: data[STATE],
        "action": data["action"],
    }
    if kind == "act":
        data |= {key: data[key][:, 0] for key in (IMAGE, STATE)}
    else:
        data["action"] = data["action"][:, torch.arange(-1, HORIZON - 1).clamp(0, CHUNK - 1)]
    data["action_is_pad"] = torch.zeros(data["action"].shape[:2], dtype=torch.bool)

    policy.set_submodule(BACKBONES[kind], Cached(kind))
    optimiser = torch.optim.AdamW(policy.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, total_steps=updates)
    for _ in range(updates):
        rows = torch.randint(len(images), (32,))
        optimiser.zero_grad()
        policy({key: each[rows] for key, each in data.items()})[0].backward()
        optimiser.step()
        schedule.step()
    policy.set_submodule(BACKBONES[kind], backbone)
    policy.eval()


def own_loop(policy, pre, post, seeds):
    """Each episode's success, by the steps of LeRobot's `rollout`."""
    with CoffeeButton() as env:
        for seed in seeds:
            policy.reset()
            (observation, _), success, late = env.reset(seed=seed), False, False
            while not (success or late):
                with torch.inference_mode():
                    action = post(policy.select_action(pre(preprocess_observation(observation))))
                observation, _, success, late, _ = env.step(action[0].numpy())
            yield success


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=SETTINGS)
    parser.add_argument("folder")
    parser.add_argument("--updates", type=int, default=2000)
    parser.add_argument("--episodes", type=int, default=30)
    options = parser.parse_args()

    torch.manual_seed(0)
    lessons = demonstrate(episodes=200)
    policy, pre, post = build(options.kind, lessons)
    train(options.kind, policy, pre, lessons, options.updates)
    for each in (policy, pre, post):
        each.save_pretrained(options.folder)
    own = sum(own_loop(policy, pre, post, range(options.episodes))) / options.episodes
    print(f"LeRobot's loop: {own:.0%}")
    for name, make_env in (("evaluate", CoffeeButton), ("black frames", in_the_dark)):
        found = ag.evaluate(make_env, options.folder, episodes=options.episodes, workers=0)
        print(f"{name}: {found.success_rate:.0%}")
