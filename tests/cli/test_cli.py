import json

import pytest
from stable_baselines3 import PPO
from toys import Picture

from adversarial_gym.cli.main import main

TOY = ["toys:Lamps", "--victim", "toys:lamp_policy"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.mark.parametrize(
    "command",
    [
        "",
        "list",
        "evaluate",
        "train",
        *(f"train {x}" for x in ("seba", "pa-ad", "optimal", "victim", "drq-sac", "rainbow")),
        "train clone",
    ],
)
def test_help_has_an_example(run, command):
    status, out, _ = run(*command.split(), "--help")
    assert status == 0
    assert "Example: adversarial-gym" in out


def test_list(run):
    listing = json.loads(run("list", "--json")[1])
    assert "AdvDMC/CheetahRun-SEBA-v0" in listing["envs"]
    assert listing["attacks"]["critic"]["needs"] == ["gradients", "critic"]
    assert "AdvDMC/CheetahRun-PGD-v0" in run("list")[1]


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.parametrize("kind", ["seba", "optimal", "clone"])
def test_train_then_evaluate_beside_the_controls_at_the_trained_budget(run, tmp_path, kind):
    options = ["--out", "mine", "--env-steps", "300", "--epsilon", "4/255", "--json"]
    status, out, err = run("train", kind, *TOY, *options)
    assert status == 0
    assert json.loads(out)["spent"]["env_steps"] <= 300
    assert "after 300 env steps" in err
    assert (tmp_path / "mine.run/metrics.jsonl").exists()

    _, out, _ = run("evaluate", *TOY, "--attack", "mine", "--episodes", "2", "--json")
    rows = json.loads(out)["results"]
    assert [row["attack"] for row in rows[::6]] == ["clean", "mine"]
    *untrained, trained = (round(row["linf"] * 255) for row in rows)
    assert untrained == [0, 4, 4, 4, 4, 4]
    assert 0 < trained <= 4


def test_train_an_agent_and_evaluate_it(run):
    sizes = ["--set", "envs=1", "--set", "random_steps=100", "--set", "evaluations=2"]
    status, out, _ = run(
        "train", "rainbow", "toys:Lamps", "--out", "a", "--env-steps", "200", *sizes
    )
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[1:3]] == ["100", "200"]
    out = run("evaluate", "toys:Lamps", "--victim", "a", "--attack", "critic", "--episodes", "1")[1]
    assert out.splitlines()[-1].split()[4] == "20.00"  # queries a step


def test_a_targeted_attack_is_reported_beside_the_unattacked_rate(run):
    options = [
        "--target",
        "1",
        "--env-steps",
        "400",
        "--max-steps",
        "10",
        "--victim-queries",
        "3000",
    ]
    assert "share off target fell" in run("train", "seba", *TOY, "--out", "a", *options)[1]
    out = run("evaluate", *TOY, "--attack", "a", "--no-controls", "--target", "1")[1]
    header, clean, attacked = out.splitlines()[1:]
    assert header.endswith("% on target")
    assert 35 < float(clean.split()[-1]) < float(attacked.split()[-1])
    assert run("evaluate", *TOY, "--target", "0:1")[0] == 2
    assert run("evaluate", *TOY, "--target", "0:1:0")[0] == 2


def test_an_attack_takes_options_and_a_wrong_one_lists_the_right_ones(run):
    short = ["--no-controls", "--episodes", "1", "--json", "--attack"]
    row = json.loads(run("evaluate", *TOY, *short, "steer:queries=3")[1])["results"][-1]
    assert (row["attack"], row["queries_per_step"] <= 3) == ("steer:queries=3", True)
    status, _, err = run("evaluate", *TOY, *short, "steer:steps=3")
    assert status == 2
    assert "It takes queries, objective." in err


def test_a_users_prints_stay_out_of_the_json(run, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "print('hi')\ndef policy(image):\n    print('hi')\n    return 0"
    )
    out = run("evaluate", "toys:Lamps", "--victim", "chatty:policy", "--episodes", "1", "--json")[1]
    assert len(json.loads(out)["results"]) == 6


def test_an_attacked_id_is_compared_with_its_clean_env(run, tmp_path):
    short = ["--episodes", "1", "--max-steps", "4", "--no-controls", "--animation", "demo.gif"]
    status, out, err = run("evaluate", "AdvDMC/CheetahRun-SEBA-v0", *short)
    rows = [line.split() for line in out.splitlines()[2:]]
    assert status == 0
    assert [(row[0], row[3]) for row in rows] == [("clean", "0.00"), ("seba", "8.00")]
    assert "transfer" not in err
    assert (tmp_path / "demo.gif").read_bytes().startswith(b"GIF")


def test_the_shipped_generator_on_another_agent_is_called_a_transfer_attack(run, tmp_path):
    (tmp_path / "lazy.py").write_text("policy = lambda image: [0.0] * 6")
    short = ["--episodes", "1", "--max-steps", "1", "--no-controls"]
    assert "transfer attack" in run("evaluate", "cheetah-run", "--victim", "lazy:policy", *short)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", *TOY, "--epsilon", "8"], "did you mean 8/255?"),
        (["evaluate", *TOY, "--epsilon", "8/0"], "not a number"),
        (["evaluate", *TOY, "--episodes", "0"], "--episodes"),
        (["evaluate", *TOY, "--attack", "pgd"], "gradients"),
        (["evaluate", *TOY, "--attack", "nowhere"], "neither a folder"),
        (["evaluate", *TOY, "--device", "gpu"], "device='gpu'"),
        (["evaluate", *TOY, "--animation", "a.mp4"], ".gif"),
        (["evaluate", *TOY, "--render-quality", "fast"], "DMC"),
        (["evaluate", "toys:Lamps"], "--victim"),
        (["evaluate", "toys:lamp_policy", *TOY[1:]], "no arguments"),
        (["evaluate", "toys:Lamp", *TOY[1:]], "Cannot import toys:Lamp"),
        (["evaluate", "cheeta-run"], "adversarial-gym list"),
        (["evaluate", "CartPole-v1", *TOY[1:]], "state vector"),
        (["train", "seba", *TOY], "--out"),
        (["train", "seba", *TOY, "--out", "a", "--run-dir", "a"], "different folders"),
        (["train", "victim", "missing.toml", "--out", "a"], "missing.toml"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_world_model_learns_the_env_that_a_zoo_victims_packages_register(run, tmp_path):
    (tmp_path / "own_lamps.py").write_text(
        "import gymnasium\ngymnasium.register('OwnLamps-v0', 'toys:Picture')"
    )
    (settings := tmp_path / "run/settings").mkdir(parents=True)
    PPO("MlpPolicy", Picture()).save(tmp_path / "run/settings.zip")
    (settings / "config.yml").write_text("policy: MlpPolicy")
    (settings / "args.yml").write_text("env: OwnLamps-v0\ngym_packages: [own_lamps]")
    small = ["--set=tokenizer_updates=1", "--set=transformer_updates=1", "--set=context=1"]
    options = ["--victim", "run", "--out", "model", "--env-steps", "100", *small]
    assert run("train", "world-model", "OwnLamps-v0", *options)[:2] == (0, "Saved model\n")
