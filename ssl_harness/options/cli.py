"""The command line, checked and turned into a request."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..data.sources import DATA_DIR
from ..data.weights import find_encoder, kind_of, read_weights
from ..device import choose_device, describe_device
from ..errors import UserError, unknown
from ..precision import is_slow_gpu
from ..whitening import is_whitening
from .experiments import EXPERIMENTS
from .methods import Method, Wiring
from .presets import PRESETS, Preset, resolve_settings
from .settings import Settings, check, flag

ABOUT = """Bayesian self-supervised learning (P1) and CrossSiam (P2). Start with --quick.

A SOURCE is cifar10, cifar100, stl10, svhn, tiny-imagenet, imagenet10, shapes (built in),
a folder of images, a .zip of one, or an .npz file.

After a run, `predict SOURCE --model FILE` classifies new images, and `compare DIR ...` sets
runs side by side. Each has its own --help."""
SMALLER = (
    "this GPU trains in float32, which is slow, so --quick takes a narrower encoder. "
    "For the full width, pass --preset quick-gpu in place of --quick."
)


@dataclass(frozen=True)
class Request:
    wiring: Wiring
    experiments: list[str]
    preset: str
    overrides: dict[str, Any]
    device: torch.device
    device_note: str
    out: Path
    data: str | None
    pretrain_data: str | None
    ood: list[str]
    methods: list[str]
    baseline: str | None  # for the last screen
    data_dir: Path
    imagenet: Path | None
    weights: Path | None
    dry_run: bool
    as_found: bool
    resume: bool
    retrain: bool
    adopt: list[str] | None  # the methods that --adopt names; without any, it means all
    jobs: int  # how many run at once; with 0, the command chooses
    from_photos: bool  # --weights are a ResNet-18's that has learned from large photos

    @property
    def row(self) -> Preset:
        return PRESETS[self.preset]

    def settings(self, experiment: str | None = None) -> tuple[Settings, dict[str, str]]:
        """Their values, and where each comes from."""
        row = EXPERIMENTS[experiment] if experiment else None
        has_folds = bool(row and self.wiring.has_folds(*row.methods))
        preset = self.row
        if self.from_photos and not has_folds and not (row and row.imagenet_weights):
            preset = replace(preset, changes=preset.changes | preset.from_photos)
        return resolve_settings(preset, row, self.overrides, has_folds)

    def methods_of(self, experiment: str, names: Sequence[str]) -> list[Method]:
        return self.wiring.chosen(EXPERIMENTS[experiment].methods, names)

    def adopts(self, method: str) -> bool:
        return self.adopt is not None and (not self.adopt or method in self.adopt)

    def headline(self) -> str:
        named = self.data or ("the papers'" if self.row.papers_data else "cifar10")
        line = f"Bayesiam on {describe_device(self.device)}; preset {self.preset}; data {named}"
        return line + (f"\nnote: {self.device_note}" if self.device_note else "")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def build_parser() -> Parser:
    listing = "\n".join(f"  {name:<20}{entry.about}" for name, entry in EXPERIMENTS.items())
    parser = Parser(
        usage="%(prog)s [EXPERIMENT ...] (--quick | --preset NAME) [options]",
        description=f"{ABOUT}\n\nexperiments (--quick runs the first three):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # or a new flag could break a command that works today
    )
    add = parser.add_argument
    add("experiments", nargs="*", help=argparse.SUPPRESS)
    add("--quick", action="store_true", help="a run of a few minutes, sized to the device")
    add("--preset", metavar="NAME", help=", ".join(PRESETS))
    add("--data", metavar="SOURCE", help="labelled images")
    add("--pretrain-data", metavar="SOURCE", help="P1's unlabelled images (default: --data's)")
    add("--ood", metavar="SOURCE", nargs="+", action="extend", default=[], help="foreign images")
    add("--out", metavar="DIR", type=user_path, help="where all is saved (default: runs/PRESET)")
    add("--device", help="cuda, cuda:N, mps or cpu (default: the best there is)")
    add("--dry-run", action="store_true", help="list the jobs and downloads; train nothing")
    methods = "only these. A name may also be OBJECTIVE+RULE, and may end in +AUGMENTATION"
    add("--methods", metavar="NAME", nargs="+", default=[], help=methods)
    add("--baseline", metavar="NAME", help="what your methods are compared with (default: BBYOL)")
    again = parser.add_mutually_exclusive_group().add_argument
    again("--resume", action="store_true", help="let edited code go on with its earlier work")
    again("--retrain", action="store_true", help="do the work again, even if it is stored")
    adopt = "score the latest stored encoders again: of these methods, or else of all"
    add("--adopt", metavar="NAME", nargs="*", help=adopt)
    at_once = "run N jobs at once, with a thread each (default: 1, or all cores in a quick CPU run)"
    add("--jobs", metavar="N", type=int, default=0, help=at_once)
    cache = DATA_DIR
    add("--data-dir", metavar="DIR", type=user_path, default=cache, help=f"downloads ({cache})")
    add(
        "--as-found",
        action="store_true",
        help="leave twins and masks alone, and take the top folders as the classes",
    )
    add("--imagenet", metavar="DIR", type=user_path, help="your ImageNet folder, for imagenet10")
    start = "a state dict or a checkpoint for P1's encoder to start from"
    add("--weights", metavar="FILE", type=user_path, help=start)
    group = parser.add_argument_group("settings, with [the value in the paper preset; its origin]")
    for entry in fields(Settings):
        many = isinstance(entry.default, tuple)
        values: Any = entry.default if many else [entry.default]
        about, origin, allowed = entry.metadata.values()
        how: Any = {"type": type(values[0]), "nargs": "+" if many else None, "metavar": "X"}
        if isinstance(entry.default, bool):
            how = {"action": argparse.BooleanOptionalAction}
        about += f": {', '.join(allowed)}" if not isinstance(allowed, str) else ""
        about += f" [{' '.join(map(str, values))}; {origin}]"
        group.add_argument(flag(entry.name), help=about, **how)
    return parser


def with_weights(request: Request, weights: Path) -> Request:
    """The request with what --weights implies: the file's encoder, and settings that suit it."""
    state, implied = find_encoder(read_weights(weights), str(weights))[0], dict[str, Any]()
    encoder, widths = kind_of(state)
    if "encoder" not in request.overrides:
        for name in request.experiments:  # P2 takes no weights, so its own widths do not count
            is_p2 = request.wiring.has_folds(*EXPERIMENTS[name].methods)
            s, _ = request.settings(None if is_p2 else name)
            if encoder != re.sub("-shallow$|-fast$", "", s.encoder) or widths not in ((), s.widths):
                implied |= {"encoder": encoder} | ({"widths": widths} if widths else {})
    # A whitened ResNet is one of ours, from small images.
    from_photos = encoder == "resnet18" and not is_whitening(
        state.get("conv1.weight", torch.ones(2))
    )
    is_set = "finetune_lr" in request.overrides or (from_photos and request.row.from_photos)
    if request.row.rates_for_weights and not is_set:
        implied["finetune_rates"] = request.row.rates_for_weights
    return replace(request, overrides=implied | request.overrides, from_photos=from_photos)


def refuse_stray_word(word: str, argv: list[str], parser: Parser) -> NoReturn:
    """A word that is not an experiment is often one value too many for the flag before it."""
    if word in ("predict", "compare"):
        raise UserError(f"`{word}` must be the first word of the command.")
    before = [other.split("=")[0] for other in argv[: argv.index(word)] if other.startswith("--")]
    action = parser._option_string_actions.get(before[-1]) if before else None
    message = str(unknown("experiment", word, [*EXPERIMENTS, "predict", "compare"]))
    if action and action.nargs != 0:
        advice = "takes one value; for a sweep, run once for each and then use `compare`"
        message = f"{before[-1]} {advice}. What follows that value is an {message}"
    raise UserError(message)


def parse(argv: Sequence[str], wiring: Wiring) -> Request:
    argv, parser = list(argv), build_parser()
    args, extra = parser.parse_known_intermixed_args(argv or ["--help"])
    if extra:
        raise unknown("option", extra[0].split("=")[0], parser._option_string_actions)
    if args.adopt:  # experiments may follow it, as they may any switch
        args.experiments += [word for word in args.adopt if word in EXPERIMENTS]
        args.adopt = [word for word in args.adopt if word not in EXPERIMENTS]
    for name in args.experiments:
        if name not in EXPERIMENTS:
            refuse_stray_word(name, argv, parser)
    if args.quick == (args.preset is not None):
        raise UserError("pass either --quick or --preset NAME.")
    if not args.quick and args.preset not in PRESETS:
        raise unknown("preset", args.preset, PRESETS)
    check("--jobs", args.jobs, "[0, 1000]")
    args.device, args.device_note = choose_device(args.device)
    args.preset = args.preset or ("quick-cpu" if args.device.type == "cpu" else "quick-gpu")
    args.out = args.out or Path("runs", args.preset)
    if args.quick and is_slow_gpu(args.device):
        args.preset, args.device_note = "quick-small-gpu", SMALLER
    preset = PRESETS[args.preset]
    args.methods = args.methods or ([] if args.experiments else [*preset.methods])
    args.experiments = [*dict.fromkeys(args.experiments or preset.experiments)]
    args.wiring, args.overrides, args.from_photos = wiring, {}, False
    for name in (entry.name for entry in fields(Settings)):
        if isinstance(value := getattr(args, name), list):
            value = tuple(value if name == "widths" else sorted(set(value)))
        args.overrides |= {} if value is None else {name: value}
    request = Request(**{entry.name: getattr(args, entry.name) for entry in fields(Request)})

    request = with_weights(request, request.weights) if request.weights else request
    tables = [EXPERIMENTS[name].methods for name in request.experiments]
    for name, methods in zip(request.experiments, tables, strict=True):
        settings, _ = request.settings(name)  # this checks every value, before images are loaded
        if not wiring.has_folds(*methods):
            settings.cycles()
    for name in request.methods:
        if not any(wiring.chosen(methods, [name]) for methods in tables):
            if "+" in name:
                raise UserError(f"these experiments lack '{name}'. Is it for the other paper's?")
            raise unknown("method", name, [method.name for methods in tables for method in methods])
    known = [method.name for row in EXPERIMENTS.values() for method in row.methods]
    for name in request.adopt or ():
        if name not in known and not (
            "+" in name and any(wiring.chosen(m, [name]) for m in tables)
        ):
            raise unknown("method", name, known)
    return request
