"""A hardened student as a `Victim` with every kind of access, which saves and exports."""

import copy
import io
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.hardening.proof import Proof
from adversarial_gym.hardening.student import Student
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import PathLike, save_checkpoint, write_atomically
from adversarial_gym.spaces.batches import map_arrays, stack, to_tensors
from adversarial_gym.spaces.descriptions import build_space
from adversarial_gym.victims.adapters.sb3.policies import TrainingEnv
from adversarial_gym.victims.victim import Victim

ARCHITECTURE = "student"


class HardenedVictim(Victim):
    """What `harden` returns. `training` records how it was made, and `proof` how it did."""

    module: Student
    proof: Proof

    def __init__(self, student: Student, training: Mapping[str, Any], name: str) -> None:
        reader, discrete = _Reader(student.eval().requires_grad_(False)), student.codec.discrete
        critic: Any = reader.q_values if discrete else reader.value
        memory: Any = {"reset": reader.reset, "get_state": reader.get, "set_state": reader.set}
        super().__init__(
            reader.act,
            batched=True,
            scores=reader.scores if discrete else None,
            network=reader.network,
            critic=critic if student.is_reactive else None,
            chunk=student.chunk,
            frames=student.frames,
            name=name,
            module=student,
            **({} if student.memory is None else memory),
        )
        self.state_axis = 0
        self.training, self.takes_raw, self.inspected = dict(training), True, True
        if sb3 := training.get("sb3"):
            trained = build_space(sb3["observations"])
            self.training_env = TrainingEnv(trained, sb3["recipe"], sb3["masked"], trusted=False)

    def save(self, folder: PathLike) -> Path:
        """Write a checkpoint that `load_victim` opens, and return its folder."""
        student = self.module
        details = {"architecture": ARCHITECTURE, "network": student.arguments}
        details |= {"training": self.training, "proof": asdict(self.proof)}
        weights = {name: each.half() for name, each in student.named_parameters()}
        save_checkpoint(folder, "victim", details, student.state_dict() | weights)
        return Path(folder)

    def export(self, file: PathLike) -> None:
        """Write a `.pt2` file that needs only torch: `torch.export.load(file).module()`.

        That module takes a batch of observations as tensors, and gives a batch of actions. With
        memory, it also takes a `(B, 128)` state, which starts as zeros, and gives the next one.
        """
        check_export(file)
        student = copy.deepcopy(self.module).cpu().to(memory_format=torch.contiguous_format)
        first = self.cadence.at_start(_blank(student.layout.observation_space))
        example: tuple[Any, ...] = (to_tensors(stack([first] * 2)),)
        example += (student.initial_state().repeat(2, 1),) * self.recurrent
        rows = torch.export.Dim("batch")
        shapes = map_arrays(lambda _: {0: rows}, example)
        # The example stays in the file: without it, torch takes a dict's keys in one order only.
        program = torch.export.export(student, example, dynamic_shapes=shapes)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # it names this machine's folders
        torch.export.save(program, data := io.BytesIO())
        write_atomically(Path(file), data.getvalue())


def check_export(file: PathLike) -> None:
    """Refuse a name that torch would not load."""
    if Path(file).suffix != ".pt2":
        raise UsageError(f"An export is a file that ends in .pt2, not {str(file)!r}.")


class _Reader:
    """The student's answers, in the forms that a `Victim` takes."""

    def __init__(self, student: Student) -> None:
        self._student, self._codec = student, student.codec
        self.reset()

    def reset(self) -> None:
        self._state = None if self._student.memory is None else self._student.initial_state()

    def get(self) -> Any:
        return self._state

    def set(self, state: Any) -> None:
        self._state = state

    @torch.no_grad()
    def act(self, batch: Any) -> Any:
        return self._codec.actions(self._outputs(to_tensors(batch)))

    @torch.no_grad()
    def scores(self, batch: Any) -> np.ndarray:
        return self.network(to_tensors(batch)).cpu().numpy()

    def network(self, batch: Any) -> Tensor:
        raw = self._codec.raw(self._outputs(batch))
        return raw if self._student.chunk is None else raw.unflatten(1, (self._codec.steps, -1))

    def value(self, batch: Any, actions: Tensor) -> Tensor:
        features = self._student.features(*self._student.read(batch))
        actions = actions.reshape(len(features), -1).to(features)
        zero, one = (
            self._codec.scale(torch.full_like(actions, x)).view_as(actions) for x in (0, 1)
        )
        return self._student.critics(features, (actions - zero) / (one - zero)).amin(1)

    def q_values(self, batch: Any) -> Tensor:
        """Of each choice, with the student's own in any other part."""
        student, size = self._student, self._codec.size
        noticed, extras = student.read(batch)
        own = student.act(features := student.features(noticed, extras), extras)
        tried = self._codec.executed(own)[:, None].repeat(1, size, 1)
        for columns, _ in self._codec.parts:
            tried[:, columns, columns] = torch.eye(size).to(own)[columns, columns]
        values = student.critics(features[:, None].expand(-1, size, -1), tried).amin(2)
        return self._codec.raw(student.mask(values, extras))

    def _outputs(self, batch: Any) -> Tensor:
        outputs, self._state = self._student.look(batch, self._state)
        return outputs


def _blank(space: Any) -> Any:
    (space := copy.deepcopy(space)).seed(0)
    return space.sample()
