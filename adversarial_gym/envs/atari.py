"""Arcade Learning Environment games, preprocessed as in DQN."""

from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import UsageError

_FRAMES_PER_EPISODE = 108_000  # 30 minutes of play, ALE's usual limit


class _Preprocessing(AtariPreprocessing):
    """It reads the screens that it needs, so the emulator need not convert one for each frame."""

    def step(self, action: Any) -> Any:
        emulator: Any = self.unwrapped
        emulator._obs_type = "ram"
        try:
            return super().step(action)
        finally:
            emulator._obs_type = "grayscale"


def make_atari_env(
    game: str,
    *,
    repeat_action_probability: float = 0.0,
    size: int = 84,
    frames: int = 4,
    render_mode: str | None = None,
) -> gym.Env:
    """Stacked grey frames, a decision every 4 frames, random no-op starts, unclipped rewards."""
    require_extra("atari", "Atari", "ale_py", "cv2")
    import ale_py
    from ale_py import roms

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    spellings = {rom.replace("_", ""): rom for rom in roms.get_all_rom_ids()}
    rom = spellings.get(game.lower().replace("_", "").replace("-", ""))
    if rom is None:
        raise UsageError(f"ALE has no game {game!r}. Its games: {', '.join(spellings.values())}.")
    emulator = ale_py.AtariEnv(
        rom,
        obs_type="grayscale",
        frameskip=1,
        repeat_action_probability=repeat_action_probability,
        max_num_frames_per_episode=_FRAMES_PER_EPISODE,
        render_mode=render_mode,
    )
    # As for the DMC envs, "human" is left to the window that `gym.make` adds.
    emulator.metadata = {**emulator.metadata, "render_modes": ["rgb_array"]}
    return FrameStackObservation(_Preprocessing(emulator, screen_size=size), frames)


make_atari_env.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]
