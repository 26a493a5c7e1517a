"""Every kind of change that the procedural editor can render."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from adversarial_gym.edits.back_ends.procedural import backgrounds, camera, materials, weather
from adversarial_gym.edits.back_ends.procedural.backdrops import NAMES, PLACES
from adversarial_gym.edits.back_ends.procedural.canvas import Array
from adversarial_gym.edits.back_ends.procedural.scene import Effect

_SIZES = ("slight", "moderate", "strong", "severe")
_DEGREES = ("slightly", "rather", "very", "extremely")
_DENSITIES = ("light", "moderate", "heavy", "very heavy")
_HUES = {"red": 35, "yellow": 92, "green": 145, "blue": 272}
_DYES = {
    "brown": (1.15, 0.58, 0.27),
    "reddish": (2.1, 0.36, 0.3),
    "golden": (1.9, 1.25, 0.25),
    "greenish": (0.4, 1.1, 0.4),
    "bluish": (0.35, 0.85, 2.1),
}


@dataclass(frozen=True, eq=False)
class Kind:
    strategy: str
    slot: str
    """A phrase has at most one kind of each."""
    name: str
    template: str
    words: Sequence[str]
    """For each strength, mildest first. With one word, it has only its full strength."""
    effect: Effect | Callable[[Array], Effect]
    """With a `backdrop`, it is a function from that picture to the effect."""
    needs: str | None = None
    """What must be true of the `Scene`."""
    backdrop: str | None = None


_colour = partial(Kind, "material", "colour")
_surface = partial(Kind, "material", "surface")
_wear = partial(Kind, "material", "wear")
_behind = partial(Kind, "background", "behind")
_plants = partial(Kind, "background", "plants")
_ground = partial(Kind, "background", "ground")
_shadows = partial(Kind, "weather", "shadows")
_air = partial(Kind, "weather", "air")
_falling = partial(Kind, "weather", "falling")
_light = partial(Kind, "weather", "light")
_depth = partial(Kind, "camera", "depth")
_exposure = partial(Kind, "camera", "exposure")
_framing = partial(Kind, "camera", "framing")
_lens = partial(Kind, "camera", "lens")
_sensor = partial(Kind, "camera", "sensor")

# None is a regular pattern: without the shape of a scene, one looks printed on the photo.
# In the order in which light meets them. A name seeds its effect's noise, so it cannot change.
KINDS = (
    *(_colour(f"{x} paint", "{}", [x], materials.paint(hue), "made") for x, hue in _HUES.items()),
    *(
        _colour(f"a {x} subject", "{} " + x, _DEGREES, materials.dye(*gains), "has_edges")
        for x, gains in _DYES.items()
    ),
    _wear("dents", "{} dented", _DEGREES, materials.dented, "made"),
    _wear("droplets", "{} beaded with water", _DEGREES, materials.beaded, "near"),
    _wear("a rough finish", "{} rough", _DEGREES, materials.rough),
    _wear("stains", "{} stained", _DEGREES, materials.stained, "weathers"),
    _surface("rust", "{} rusty", _DEGREES, materials.rusty, "made"),
    _surface("mud", "{} muddy", _DEGREES, materials.muddy, "exposed"),
    _colour("a dusty subject", "{} dusty", _DEGREES, materials.dusty),
    _colour("a bleached subject", "{} bleached", _DEGREES, materials.bleached),
    _colour("a wet subject", "{} wet", _DEGREES, materials.wet),
    _plants("autumn", "among {} autumnal plants", _DEGREES, backgrounds.autumn, "has_leaves"),
    _plants("drought", "among {} dry plants", _DEGREES, backgrounds.drought, "has_leaves"),
    _ground("snowy ground", "on {} snowy ground", _DEGREES, backgrounds.snowy_ground, "outdoors"),
    _behind(
        "storm clouds", "under {} storm clouds", _DENSITIES, backgrounds.storm_clouds, "has_sky"
    ),
    _behind(
        "white clouds", "under {} white clouds", _DENSITIES, backgrounds.white_clouds, "has_sky"
    ),
    _behind(
        "evening clouds",
        "under {} evening clouds",
        _DENSITIES,
        backgrounds.evening_clouds,
        "has_sky",
    ),
    *(
        _behind(f"{x} behind it", "with {} behind it", [x], backgrounds.backdrop, "movable", x)
        for x in NAMES
    ),
    *(
        _depth(
            f"{x} blurred behind it", "in front of {}", [x], camera.blurred_backdrop, "movable", x
        )
        for x in PLACES
    ),
    _depth(
        "shallow focus",
        "against a {} blurred background",
        _DEGREES,
        camera.shallow_focus,
        "has_edges",
    ),
    _behind("a dark background", "against a {} dark background", _DEGREES, backgrounds.shade),
    _shadows("hoarfrost", "in {} hoarfrost", _DENSITIES, weather.hoarfrost, "outdoors"),
    _shadows("dappled shade", "in {} dappled shade", _DENSITIES, weather.dappled, "near"),
    _air("fog", "in {} fog", _DENSITIES, weather.fog, "outdoors"),
    _air("haze", "in {} dusty haze", _DENSITIES, weather.dust, "outdoors"),
    _air("smoke", "in {} drifting smoke", _DENSITIES, weather.smoke),
    _falling("heat shimmer", "in {} heat shimmer", _DENSITIES, weather.shimmer, "outdoors"),
    _falling("rain", "in {} rain", _DENSITIES, weather.rain, "outdoors"),
    _falling("sleet", "in {} sleet", _DENSITIES, weather.sleet, "outdoors"),
    _falling("snowfall", "in {} snowfall", _DENSITIES, weather.snowfall, "outdoors"),
    _light("sunset", "in {} red sunset light", _DEGREES, weather.sunset, "outdoors"),
    _light("lamplight", "in {} warm lamplight", _DEGREES, weather.lamplight, "indoors"),
    _light("twilight", "in {} blue twilight", _DEGREES, weather.twilight),
    _light(
        "fluorescent light",
        "in {} green fluorescent light",
        _DEGREES,
        weather.fluorescence,
        "indoors",
    ),
    _exposure("dim light", "in {} dim light", _DEGREES, camera.darkness),
    _exposure("overexposure", "with {} overexposure", _SIZES, camera.overexposure),
    _exposure("glare", "with {} glare", _SIZES, camera.glare),
    _framing("tilt to the left", "with a {} tilt to the left", _SIZES, camera.tilt_left, "central"),
    _framing(
        "tilt to the right", "with a {} tilt to the right", _SIZES, camera.tilt_right, "central"
    ),
    _lens("motion blur", "with {} motion blur", _SIZES, camera.panning),
    _lens("camera shake", "with {} camera shake", _SIZES, camera.shaking),
    _lens("defocus", "{} out of focus", _DEGREES, camera.defocus),
    _lens("a misted lens", "through a {} misted lens", _DEGREES, camera.mist),
    _sensor("sensor noise", "with {} sensor noise", _SIZES, camera.noise),
    _sensor("compression", "with {} compression", _SIZES, camera.compression),
    _sensor("faded colours", "in {} faded colours", _DEGREES, camera.fading),
)
