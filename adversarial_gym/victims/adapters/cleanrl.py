"""CleanRL's agents, which sample an action and never return their logits."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

_HEADS = {
    "get_action_and_value": ("actor_mean", "actor"),  # PPO
    "get_action": ("fc_logits", "network"),  # discrete SAC; C51
}


def is_cleanrl_agent(module: Any) -> bool:
    """Its DQN is not one: that has an ordinary `forward`."""
    return _method_and_head(module) is not None


class CleanRLAgent(nn.Module):
    """Runs the agent's own method, with its own scaling, and reads the head's output on the way."""

    def __init__(self, agent: nn.Module) -> None:
        super().__init__()
        found = _method_and_head(agent)
        assert found is not None
        self.agent, (self._method, self._head) = agent, found
        self.recurrent = "lstm_state" in inspect.signature(getattr(agent, self._method)).parameters

    def forward(self, pixels: Tensor, state: Any = None) -> Any:
        agent: Any = self.agent
        memory, seen = [], list[Tensor]()
        if self.recurrent:
            zeros = pixels.new_zeros(agent.lstm.num_layers, len(pixels), agent.lstm.hidden_size)
            memory = [state or (zeros, zeros), pixels.new_zeros(len(pixels))]
        head = getattr(agent, self._head)
        with head.register_forward_hook(lambda *call: seen.append(call[2])):
            result = getattr(agent, self._method)(pixels, *memory)
        if hasattr(agent, "atoms"):
            return seen[-1].view(len(pixels), -1, len(agent.atoms)).softmax(2) @ agent.atoms
        return (seen[-1], result[-1]) if self.recurrent else seen[-1]


def _method_and_head(module: Any) -> tuple[str, str] | None:
    for method, heads in _HEADS.items():
        for head in heads if hasattr(module, method) else ():
            if isinstance(getattr(module, head, None), nn.Module) and (
                head != "network" or isinstance(getattr(module, "atoms", None), torch.Tensor)
            ):
                return method, head
    return None
