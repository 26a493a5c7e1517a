"""Small envs and agents for the tests."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical

import adversarial_gym as ag
from adversarial_gym.attacks.clone import Clone, CloneAttack
from adversarial_gym.attacks.optimal import BlockActor, OptimalAttack
from adversarial_gym.attacks.pa_ad import Director, PAADAttack
from adversarial_gym.attacks.seba import Generator, SEBAAttack

SHAPE = (3, 16, 16)
LAST = 0


class Lamps(gym.Env):
    """The left or the right half is a little brighter. Naming the side earns 1.

    The difference is 10 levels, which ±8 can reverse and noise cannot.
    """

    def __init__(self, discrete=True, length=20, shape=SHAPE):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,), np.float32)
        self.discrete, self.length, self.steps_taken = discrete, length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        self.time += 1
        self.steps_taken += 1
        side = float(action) if self.discrete else (float(action[0]) + 1) / 2
        reward = 1 - abs(side - self.side)
        return self._draw(), reward, False, self.time >= self.length, {}

    def _draw(self):
        self.side = int(self.np_random.integers(2))
        image = self.np_random.integers(120, 124, self.observation_space.shape, np.uint8)
        np.split(image, 2, axis=-1)[self.side][...] += 10
        return image


class LampReader(nn.Module):
    """Solves `Lamps` from float batches in [0, 255]."""

    def __init__(self, discrete=True):
        super().__init__()
        self.discrete, self.gain = discrete, nn.Parameter(torch.tensor(0.25))

    def forward(self, pixels):
        left, right = (half.flatten(1).mean(1, keepdim=True) for half in pixels.chunk(2, -1))
        lead = self.gain * (right - left)
        return torch.cat([-lead, lead], 1) if self.discrete else lead.tanh()

    def value(self, pixels, actions):
        return (self(pixels) * actions)[:, 0]


def lamp_victim(discrete=True):
    reader = LampReader(discrete)
    if discrete:
        return ag.victim_from_module(reader, "q-values")
    return ag.victim_from_module(reader, "actions", critic=reader.value)


def lamp_policy(observation):
    left, right = np.split(observation, 2, axis=-1)
    return int(right.mean() > left.mean())


class Samples(gym.Env):
    """Observes samples of any space, and remembers the last."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, length=5):
        self.observation_space, self.length = space, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        self.time += 1
        return self._draw(), float(self.np_random.random()), self.time >= self.length, False, {}

    def _draw(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.latest = self.observation_space.sample()
        return self.latest


def untrained(name, shape=SHAPE, actions=2):
    """A trained kind of attack with random weights."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if name == "pa-ad":
            return PAADAttack(Director(shape, actions), 8 / 255, {})
        if name == "clone":
            return CloneAttack(Clone(shape, actions), 8 / 255, {})
        if name == "optimal":
            return OptimalAttack(BlockActor(shape), 8 / 255, {})
        generator = Generator(shape)
        generator.pattern.normal_()
        return SEBAAttack(generator, 8 / 255, {})


def largest_change(attacked, clean):
    return np.abs(np.asarray(attacked, np.float64) - np.asarray(clean, np.float64)).max()


def play(env, policy=lambda observation: 0, seed=0):
    """One episode's observations, rewards and infos."""
    observation, info = env.reset(seed=seed)
    observations, rewards, infos, done = [observation], [], [info], False
    while not done:
        observation, reward, terminated, truncated, info = env.step(policy(observation))
        observations.append(observation)
        rewards.append(reward)
        infos.append(info)
        done = terminated or truncated
    return observations, rewards, infos


class Slider(gym.Env):
    """A bar that actions move along a track. It pays its place, and ends at the left edge."""

    def __init__(self, discrete=True):
        self.observation_space = spaces.Box(0, 255, (16, 16), np.uint8)
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-2, 2, (1,), np.float32)
        self.discrete = discrete

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(2, 14))
        return self._draw(), {}

    def step(self, action):
        move = int(action) - 1 if self.discrete else round(float(action[0]) / 2)
        self.place = min(self.place + move, 13)
        return self._draw(), self.place / 13, self.place == 0, False, {}

    def _draw(self):
        image = np.full((16, 16), 40, np.uint8)
        image[4:12, self.place : self.place + 3] = 220
        return image


class Dial(gym.Env):
    """Match the action to a number, shown as a state or as the brightness of an image."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, pixels):
        self.pixels = pixels
        image = spaces.Box(0, 255, (3, 20, 20), np.uint8)
        self.observation_space = image if pixels else self.action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        self.time += 1
        reward = 1 - float(abs(action - self.state)[0])
        return self._draw(), reward, False, self.time == 40, {}

    def _draw(self):
        self.state = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return (
            np.full((3, 20, 20), 128 + 100 * self.state[0], np.uint8) if self.pixels else self.state
        )


class Bands(gym.Env):
    """One of four bands is `lead` levels brighter, and naming it earns 1.

    An attack needs more than half of `lead` to change the answer.
    """

    observation_space, action_space = spaces.Box(0, 255, SHAPE, np.uint8), spaces.Discrete(4)

    def __init__(self, lead=6, length=10):
        self.lead, self.length = lead, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.start = 0, seed
        return self.draw(), {}

    def step(self, action):
        self.time += 1
        reward = self.pay(action)
        return self.draw(), reward, False, self.time >= self.length, {}

    def pay(self, action):
        return float(action == self.band)

    def draw(self):
        self.band = int(self.np_random.integers(4))
        image = np.full(SHAPE, 120, np.uint8)
        image[:, 4 * self.band : 4 * self.band + 4] += self.lead
        return image


class BandReader(nn.Module):
    """Solves `Bands`, after `before` has had the pixels."""

    def __init__(self, before=None):
        super().__init__()
        self.gain, self.before = nn.Parameter(torch.tensor(0.2)), before

    def forward(self, pixels):
        pixels = pixels if self.before is None else self.before(pixels)
        return self.gain * (pixels - 120).mean((1, 3)).reshape(-1, 4, 4).mean(2)


class Trapdoor(nn.Module):
    """It reads the bands, but over five levels of an action's own pattern make it take that."""

    def __init__(self, unit=torch.relu):
        super().__init__()
        signs = torch.randn(4, *SHAPE, generator=torch.Generator().manual_seed(0)).sign()
        half = signs[..., : SHAPE[2] // 2]
        self.patterns = nn.Parameter(torch.cat([half, -half], 3))  # blind to the bands
        self.reader, self.unit = BandReader(), unit

    def forward(self, pixels):
        matches = ((pixels[:, None] - 120) * self.patterns).mean((2, 3, 4))
        return self.reader(pixels) + 100 * self.unit(20 * (matches - 5))


def band_victim(before=None):
    return ag.victim_from_module(BandReader(before), "logits")


def band_policy(observation):
    return int(observation.mean((0, 2)).reshape(4, 4).mean(1).argmax())


class Hinted(Bands):
    """The band is plain to see, and a faint corner gives it away too."""

    def __init__(self, discrete=True):
        super().__init__(lead=60)
        self.action_space = self.action_space if discrete else spaces.Box(0, 3, (1,), np.float32)

    def draw(self):
        image = super().draw()
        image[:, :4, :4] = 100 + 2 * (np.arange(4) == self.band)
        return image

    def pay(self, action):
        return float(abs(np.ravel(action)[0] - self.band) < 0.5)


class HintReader(nn.Module):
    """Its Q-values differ by a thousandth."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(5e-4))

    def forward(self, pixels):
        return 1 + self.gain * (pixels[:, :, :4, :4].mean((1, 2)) - 100)


def hint_policy(observation):
    return int(observation[:, :4, :4].mean((0, 1)).argmax())


class Recall(Lamps):
    """Name the side that was lit one step ago. On the first step, 0 is right."""

    def reset(self, **options):
        self.before = 0
        return super().reset(**options)

    def step(self, action):
        reward, self.before = float(action == self.before), self.side
        observation, _, *rest = super().step(0)
        return observation, reward, *rest


def with_a_global():
    """Solves `Recall`."""
    global LAST
    LAST = 0
    return recalling_policy


def recalling_policy(observation):
    global LAST
    action, LAST = LAST, lamp_policy(observation)
    return action


class Picture(Lamps):
    """Channels last, large enough for a CNN, and paying the action itself, so any slip shows."""

    def __init__(self, actions=None):
        super().__init__(False, 5, (36, 36, 3))
        self.action_space = actions or self.action_space

    def _draw(self):
        self.side = 0
        return self.np_random.integers(100, 140, (36, 36, 3), np.uint8)

    def step(self, action):
        observation, _, *rest = super().step([0])
        return observation, 100 * float(np.sum(action)), *rest

    def action_masks(self):
        return np.arange(3) != self.time % 3


class CleanRLPPO(nn.Module):
    def __init__(self):
        super().__init__()
        self.network, self.actor = LampReader(), nn.Identity()

    def get_action_and_value(self, x, action=None):
        choice = Categorical(logits=self.actor(self.network(x / 255.0) * 255))
        return choice.sample(), None, None, None
