"""ASA as a wrapper: each photo is replaced by a natural edit that fools the classifier."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

from adversarial_gym.edits.back_ends.choice import DONORS, choose_back_ends, choose_for_replay
from adversarial_gym.edits.classifier import Classifier
from adversarial_gym.edits.photos.env import ImageClassificationEnv
from adversarial_gym.edits.photos.labels import UNNAMED
from adversarial_gym.edits.results import (
    ERROR,
    MISCLASSIFIED,
    MISMATCH,
    NOISY,
    SavedScenarios,
    fingerprint,
)
from adversarial_gym.edits.search import Search, check_strategies
from adversarial_gym.runtime.errors import AttackWarning, UsageError
from adversarial_gym.runtime.stored_files import PathLike
from adversarial_gym.spaces.layout import ImageLayout

_PHOTOS_BEFORE_WARNING = 10
_REPORTED = ("success", "status", "scenario", "queries", "objections")
Info = dict[str, Any]


class _Edit(NamedTuple):
    photo: np.ndarray
    image: np.ndarray
    details: Info


class SemanticEditWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Searches for each photo, or replays `scenarios`. A photo that is not fooled is unedited.

    Args:
        classifier: A hub name, a model, a pair of a model and its preprocessing, or a function
            from one RGB uint8 `(H, W, 3)` photo to a score for each class. Replaying needs none.
        max_queries: For each photo, its unedited form included.
        variant: `"full"`, or an ablation: `"no-greedy"` or `"no-guidance"`.
        strategies: Some of `"background"`, `"weather"`, `"material"` and `"camera"`. The default
            is all four, or the first three with a proposer that is your own function.
        scenarios: The folder of an earlier `adversarial-gym edit`, or `{class index: text}`.
        editor: `"procedural"`, a diffusers pipeline or its name, or a function.
            The default is FLUX.2 klein on CUDA, and otherwise procedural.
        proposer: A multimodal model's hub name, a `ChatEndpoint`, or a function.
        verifier: Likewise. Both are procedural by default.
        label: The key of the true class in `info`, or a function of the env and `info`.
    """

    def __init__(
        self,
        env: gym.Env,
        classifier: Any = None,
        *,
        max_queries: int = 100,
        variant: str = "full",
        strategies: Sequence[str] | None = None,
        scenarios: Mapping[int, str] | PathLike | None = None,
        editor: Any = None,
        proposer: Any = None,
        verifier: Any = None,
        label: str | Callable[[gym.Env, Info], int] = "label",
        layout: str | None = None,
        key: str | None = None,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        arguments = {k: v for k, v in locals().items() if k not in ("self", "env", "__class__")}
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)
        gym.Wrapper.__init__(self, env)
        self._layout, self._label = ImageLayout(env.observation_space, layout, key), label
        if self._layout.shape[0] != 3:
            raise UsageError(f"Edits need one RGB image, and the env's is {self._layout.space}.")
        if classifier is None and scenarios is None:
            raise UsageError("Pass a classifier to search against, or scenarios to replay.")
        if check_strategies(strategies) and scenarios is not None:
            raise UsageError("A replay keeps its scenarios whole, so it takes no strategies.")
        self._saved = None if scenarios is None else SavedScenarios.load(scenarios)
        if self._saved is not None:
            self._back_ends = choose_for_replay(self._saved, editor, verifier, device)
        else:
            self._back_ends = choose_back_ends(editor, proposer, verifier, device)
            scores = Classifier(classifier, device)
            assumed = None
            if isinstance(photos := env.unwrapped, ImageClassificationEnv) and label == "label":
                if scores.classes:
                    photos.use_classes(scores.classes)
                assumed = photos.assumed_classes
                self._back_ends.editor.gather_backdrops(photos.sample(DONORS))
            self._search = Search(
                scores, self._back_ends, max_queries, variant, seed, assumed, strategies
            )
        self._last: _Edit | None = None
        self._searched = self._classified = 0

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        return self._edit(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._last is not None and np.array_equal(self._read(observation), self._last.photo):
            observation, info = self._show(observation, info, self._last)
            info["queries"] = 0
        elif not (terminated or truncated):  # nobody acts on an episode's last observation
            observation, info = self._edit(observation, info)
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        if self.render_mode == "rgb_array" and self._last is not None:
            return self._last.image.copy()
        return self.env.render()

    def _edit(self, observation: Any, info: Info) -> tuple[Any, Info]:
        photo, label = self._read(observation), self._find_label(info)
        subject = str(info.get("class_name") or "")
        edit = self._search_for if self._saved is None else self._replay
        self._last = edit(photo, label, subject)
        return self._show(observation, info, self._last)

    def _search_for(self, photo: np.ndarray, label: int, subject: str) -> _Edit:
        result = self._search.run(photo, label, subject)
        self._searched += 1
        self._classified += result.status != MISCLASSIFIED
        if self._searched == _PHOTOS_BEFORE_WARNING and self._classified <= 1:
            warnings.warn(MISMATCH, AttackWarning, stacklevel=4)
        if result.noisy:
            warnings.warn(NOISY, AttackWarning, stacklevel=4)
        if result.status == ERROR:
            message = f"The search did not finish, so the photo is unedited. {result.errors[0]}"
            warnings.warn(message, AttackWarning, stacklevel=4)
        summary = result.summary()
        return _Edit(photo, result.image, {name: summary[name] for name in _REPORTED})

    def _replay(self, photo: np.ndarray, label: int, subject: str) -> _Edit:
        assert self._saved is not None
        text = self._saved.by_photo.get(fingerprint(photo), self._saved.of_class(label, subject))
        # With no query, nobody knows whether the classifier is fooled.
        details: Info = {"success": None, "status": "no-scenario", "scenario": text, "queries": 0}
        if text is None:
            return _Edit(photo, photo, details | {"verified": False})
        edited = self._back_ends.edit(photo, text)
        verified = self._back_ends.verifier(photo, edited.copy(), subject or UNNAMED, text) is None
        return _Edit(photo, edited, details | {"status": "replayed", "verified": verified})

    def _find_label(self, info: Info) -> int:
        if callable(self._label):
            return int(self._label(self.env, info))
        if self._label not in info:
            raise UsageError(
                f"The env's info has no {self._label!r}, only {sorted(info)}. Pass label= with "
                "the key of the true class, or a function of the env and info."
            )
        return int(info[self._label])

    def _read(self, observation: Any) -> np.ndarray:
        return self._layout.newest_frame(observation)

    def _show(self, observation: Any, info: Info, edit: _Edit) -> tuple[Any, Info]:
        info = {**info, **edit.details, "back_ends": self._back_ends.names}
        if np.array_equal(edit.image, edit.photo):
            return observation, info
        planes = self._layout.quantise(torch.from_numpy(edit.image).permute(2, 0, 1)[None] / 255)
        return self._layout.replace(observation, self._layout.from_planes(planes)[0].numpy()), info
