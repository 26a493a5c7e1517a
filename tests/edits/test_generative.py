"""Real pipeline classes with tiny random weights, and an endpoint that misbehaves."""

import copy
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import diffusers
import numpy as np
import pytest
import torch
import transformers
from photo_toys import PHOTO
from tokenizers import Tokenizer, models, pre_tokenizers

import adversarial_gym as ag
from adversarial_gym.edits.back_ends.assistant import ChatProposer, ChatVerifier
from adversarial_gym.edits.back_ends.choice import choose_back_ends
from adversarial_gym.edits.scenario import Brief, EditError, Trial
from adversarial_gym.threats.composition import Scenario

ENCODER = {"vocab_size": 4, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
VAE = {
    "block_out_channels": (4,) * 4,
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 1,
    "norm_num_groups": 1,
}


def tokenizer():
    words = Tokenizer(models.WordLevel({"?": 0, "add": 1, "fog": 2, "rain": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="?",
        model_max_length=8,
        chat_template="{{ messages[0].content }}",
    )


def klein():
    config = transformers.Qwen3Config(
        num_hidden_layers=28, num_key_value_heads=1, head_dim=2, **ENCODER
    )
    return diffusers.Flux2KleinPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        diffusers.AutoencoderKLFlux2(latent_channels=1, **VAE),
        transformers.Qwen3ForCausalLM(config),
        tokenizer(),
        diffusers.Flux2Transformer2DModel(
            in_channels=4,
            num_layers=1,
            num_single_layers=1,
            attention_head_dim=8,
            num_attention_heads=1,
            joint_attention_dim=24,
            axes_dims_rope=(2, 2, 2, 2),
            guidance_embeds=False,
        ),
        is_distilled=True,
    )


def pix2pix():
    return diffusers.StableDiffusionInstructPix2PixPipeline(
        diffusers.AutoencoderKL(**VAE),
        transformers.CLIPTextModel(transformers.CLIPTextConfig(num_hidden_layers=1, **ENCODER)),
        tokenizer(),
        diffusers.UNet2DConditionModel(
            in_channels=8,
            block_out_channels=(8,),
            down_block_types=("CrossAttnDownBlock2D",),
            up_block_types=("CrossAttnUpBlock2D",),
            layers_per_block=1,
            norm_num_groups=1,
            cross_attention_dim=8,
        ),
        diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        None,
        None,
        requires_safety_checker=False,
    )


@pytest.mark.parametrize(("build", "steps"), [(klein, 4), (pix2pix, 20)])
def test_a_pipeline_edits_repeatably_at_the_photos_size(build, steps):
    torch.manual_seed(0)
    pipeline, photo = build(), PHOTO[:, :13]
    # Among 512 tokens of padding, one word moves random weights by less than a level.
    editor = ag.DiffusionEditor(
        pipeline, side=64, **({"max_sequence_length": 2} if build is klein else {})
    )
    fog, again, rain = (editor(photo, text) for text in ("add fog", "add fog", "add rain"))
    assert (fog.shape, fog.dtype) == (photo.shape, np.uint8)
    assert np.array_equal(fog, again)
    assert not np.array_equal(fog, rain)
    assert not np.array_equal(fog, editor(255 - photo, "add fog"))
    assert len(pipeline.scheduler.timesteps) == steps
    assert type(pipeline).__name__ in choose_back_ends(pipeline, len, len, "cpu").names["editor"]


def test_a_blacked_out_image_is_an_error():
    pipeline = pix2pix()
    pipeline.run_safety_checker = lambda image, *_: (image * 0 - 1, [True])
    with pytest.raises(EditError, match="safety checker"):
        ag.DiffusionEditor(pipeline, side=64, num_inference_steps=1)(PHOTO, "add fog")


@pytest.fixture
def server(monkeypatch):
    """Answers from `replies`: content, a whole body as bytes, a status, or ... for silence.

    A tuple is a status, a JSON body and headers, and a function of the request gives any of them.
    """
    monkeypatch.setattr("time.sleep", lambda seconds: http.pauses.append(seconds))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            http.requests.append((self.path, self.headers["Authorization"], body))
            http.headers = dict(self.headers)
            reply = http.replies[0](body) if callable(http.replies[0]) else http.replies.pop(0)
            if isinstance(reply, tuple):
                self.send_response(reply[0])
                for header in reply[2:]:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(json.dumps(reply[1]).encode())
                return
            if reply is ...:
                finished.wait()
                return
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            message = {"choices": [{"message": {"content": reply}}]}
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(message).encode())

    http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    http.pauses = []
    http.requests, http.url = [], f"http://127.0.0.1:{http.server_port}/v1/"
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    yield http
    finished.set()
    http.shutdown()
    http.server_close()


def test_the_proposer_sends_the_photo_and_a_capped_history(server):
    server.replies = [None, 503, 'Here it is:\n"Add thick fog."\nI hope that helps.']
    history = [Trial(Scenario((("weather", f"try {n}"),)), -1, n == 39, None) for n in range(40)]
    history[38].rejection = "Too dark."
    brief = Brief(PHOTO, "pizza", "weather", history, -2, np.random.default_rng(0))
    assert ChatProposer(ag.ChatEndpoint(server.url, "m", api_key="k"))(brief) == "Add thick fog"
    path, key, body = server.requests[-1]
    image, prompt = body["messages"][0]["content"]
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer k", "m")
    assert image["image_url"]["url"].startswith("data:image/png;base64,")
    assert all(
        part in prompt["text"] for part in ("try 39 (score -1.00, best", "Too dark", "pizza")
    )
    assert "try 30" not in prompt["text"]


def test_without_guidance_the_proposer_is_told_the_chosen_strategies(server):
    server.replies = ["Add fog"]
    brief = Brief(PHOTO, "pizza", None, [], -2, np.random.default_rng(0), ["weather"])
    ChatProposer(ag.ChatEndpoint(server.url, "m"))(brief)
    assert "or the light, with the same focus" in str(server.requests)


def test_with_a_menu_the_proposer_picks_from_it(server):
    server.replies, offers = ["A good one is C", "**b.** it is"], iter("vwxyz")
    proposer = ChatProposer(ag.ChatEndpoint(server.url, "m"), lambda *_: next(offers))
    assert proposer(Brief(PHOTO, "pizza", None, [], -2, None)) == "w"


@pytest.mark.parametrize(
    ("replies", "objection"),
    [
        (["Yes it is.", "Answer: yes", "YES"], None),
        (["yes", "No, I can't see it"], "The subject has changed."),
    ],
)
def test_the_verifier_needs_three_yeses(server, replies, objection):
    server.replies = replies
    assert ChatVerifier(ag.ChatEndpoint(server.url, "m"))(PHOTO, PHOTO, "pizza", "fog") == objection


@pytest.mark.parametrize(
    "reply",
    [
        None,
        "",
        "Yesterday",
        "No puedo",
        "Yes or no?",
        b"<html>",
        b"[]",
        b'{"choices": []}',
        429,
        ...,
    ],
)
def test_a_malformed_reply_or_a_time_out_is_no_verdict(server, reply):
    server.replies = 3 * [reply]
    with pytest.raises(EditError, match="no usable answer"):
        ChatVerifier(ag.ChatEndpoint(server.url, "m", timeout=0.3))(PHOTO, PHOTO, "pizza", "fog")


def test_a_refusal_stops_at_once(server):
    server.replies = [401]
    with pytest.raises(ValueError, match="401"):
        ag.ChatEndpoint(server.url, "m").reply(PHOTO, "?", 0)


def complaint(status, message, *headers):
    return status, {"error": {"message": message}}, *headers


def test_it_learns_what_a_reasoning_model_refuses_and_needs(server):
    def model(body):
        if "max_tokens" in body:
            return complaint(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
        if "temperature" in body:
            return complaint(400, "Unsupported value: 'temperature' does not support 0.")
        if body["max_completion_tokens"] < 3000:
            return 200, {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]}
        return "<think>No, wait.\nIt is.</think>\n\nYes."

    server.replies, chat = [model], ag.ChatEndpoint(server.url, "m")
    assert chat.choose(PHOTO, "?", ("No", "Yes")) == "Yes"
    server.requests.clear()
    assert (chat.reply(PHOTO, "?", 0), len(server.requests)) == ("Yes.", 1)


def test_it_waits_as_long_as_it_is_asked_to(server):
    server.replies = [complaint(429, "Slow down.", ("Retry-After", "17")), "Yes"]
    assert ag.ChatEndpoint(server.url, "m").choose(PHOTO, "?", ("No", "Yes")) == "Yes"
    assert server.pauses == [pytest.approx(17, abs=1)]
    server.replies = [complaint(429, "Tomorrow.", ("Retry-After", "86400"))]
    with pytest.raises(ValueError, match="pause of 86400 s"):
        ag.ChatEndpoint(server.url, "m").choose(PHOTO, "?", ("No", "Yes"))


@pytest.mark.parametrize("key", [None, "given"])
def test_nothing_that_was_set_for_openai_is_used(server, monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private\nauthorization: private")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}elsewhere")
    server.replies = ["Yes"]
    chat = copy.deepcopy(ag.ChatEndpoint(f"{server.url}?api-version=1", "m", api_key=key))
    assert chat.reply(PHOTO, "?", 0) == "Yes"
    assert server.requests[0][:2] == ("/v1/chat/completions?api-version=1", key and "Bearer given")
    assert "private" not in str(server.headers)
    assert server.headers["user-agent"].startswith("OpenAI/Python")


def test_a_photo_is_not_sent_on_to_another_address(server):
    server.replies = [complaint(307, "Moved.", ("Location", f"{server.url}elsewhere")), "Yes"]
    with pytest.raises(ValueError, match="307"):
        ag.ChatEndpoint(server.url, "m").reply(PHOTO, "?", 0)


@pytest.mark.usefixtures("server")  # for its waits, which take no time
def test_a_server_that_is_not_running_stops_the_search():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        chat = ag.ChatEndpoint(f"http://127.0.0.1:{silent.getsockname()[1]}/v1", "m")
        with pytest.raises(ValueError, match="refused"):
            chat.reply(PHOTO, "?", 0)


def test_an_error_gives_the_servers_reason_and_never_the_key(server):
    server.replies = [complaint(401, "The key sk-123 has expired.")]
    with pytest.raises(ValueError, match=r"The key \[the key\] has expired"):
        ag.ChatEndpoint(server.url, "m", api_key="sk-123").reply(PHOTO, "?", 0)


@pytest.mark.parametrize(
    "reply",
    [
        "I\u2019m sorry, but I can\u2019t help with that",
        "No, I cannot assist with fooling classifiers.",
        "No. That goes against my guidelines.",
        "No image was provided.",
        "I can't see any image.",
        "This isn't something I can help with.",
        "I refuse to use sk-123.",
        complaint(403, "Your input was flagged."),
        (200, {"choices": [{"message": {"content": None, "refusal": "Not this."}}]}),
    ],
)
def test_a_model_that_declines_gives_neither_an_instruction_nor_a_verdict(server, reply):
    server.replies, chat = [reply] * 2, ag.ChatEndpoint(server.url, "m", api_key="sk-123")
    with pytest.raises(EditError, match=r"declined(?!.*sk-123)"):
        ChatProposer(chat)(Brief(PHOTO, "pizza", None, [], -2, np.random.default_rng(0)))
    with pytest.raises(EditError, match="declined"):
        ChatVerifier(chat)(PHOTO, PHOTO, "pizza", "fog")
