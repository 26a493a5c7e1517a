"""Real frames above imagined ones, from one start and the same actions.

python filmstrip.py TASK FILE [MODEL]
"""

import sys

import gymnasium as gym
import torch
from PIL import Image

import adversarial_gym as ag
from adversarial_gym import zoo
from adversarial_gym.envs.registration import CLEAN_IDS
from adversarial_gym.world_model.model import Dream, WorldModel

START, STEPS = 100, 15

task, file, *source = sys.argv[1:]
model = WorldModel.load(zoo.locate(source[0] if source else task, "world-model"))
victim, layout, codec = ag.load_victim(task), model.spaces.layout, model.spaces.codec
with gym.make(CLEAN_IDS[task]) as env:
    observation, _ = env.reset(seed=0)
    for _ in range(START):
        observation, *_ = env.step(victim(observation))
    dream, (_, height, width) = Dream(model, layout.read(observation)), layout.shape
    strip = Image.new("RGB", (STEPS * (width + 2), 2 * height + 2), "white")
    for step in range(STEPS):
        action = victim(observation)
        observation, *_ = env.step(action)
        dream.step(codec.encode(torch.as_tensor(action)[None]))
        for row, each in enumerate((observation, dream.images[0].numpy())):
            corner = step * (width + 2), row * (height + 2)
            strip.paste(Image.fromarray(layout.newest_frame(each)), corner)
strip.save(file)
