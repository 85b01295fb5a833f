"""Parses `wav.scp` pipe commands into recordings, without executing them.

A command is supported only if it just decodes one file, selects or mixes channels, and resamples.
"""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace

from sonant.corpus.manifest import ManifestEntry
from sonant.corpus.path_resolver import PathResolver
from sonant.errors import SonantError

_STANDARD_STREAMS = ("-", "pipe:", "pipe:0", "pipe:1", "/dev/stdin", "/dev/stdout")

_SHELL_SYNTAX = re.compile(r"[;&<>()*?$`]")

_QUOTED = re.compile(r"""'[^']*'|"[^"$`]*"|\\.""")

_PROGRAM_DIRECTORY_VARIABLE = re.compile(r"(^|\| *)\$\{?\w+\}?(?=/)")  # as in `$KALDI_ROOT/tools/sph2pipe`

_RATE = r"(?P<rate>\d{1,6}(?:\.\d+)?k?)"


# Per program, the options that change nothing but the sample rate and channel.
_FLAC_OPTIONS = r"-[cdsf]+|--(?:decode|stdout|silent|totally-silent|force)"

_SPH2PIPE_OPTIONS = r"-f (?:wav|rif|sph)|-p|-c ?(?P<channel>[12])"

_SOX_INPUT = r"-[qDR]|-V\d?|--no-dither|-t ?\.?(?:wav|wavpcm|flac|sph|nist|mp3|ogg|opus)"

_SOX_OUTPUT = (
    rf"{_SOX_INPUT}|(?:-r ?|--rate[ =]){_RATE}|(?:-c ?|--channels[ =])[12]|(?:-b ?|--bits[ =])(?:16|24|32)"
    r"|(?:-e ?|--encoding[ =])(?:signed(?:-integer)?|float(?:ing-point)?)|-L"
)

_SOX_EFFECTS = rf"remix (?:(?P<channel>[1-9]\d?)|-|1,2|1-2)|channels 1|rate (?:-[hv] )?{_RATE}"

_FFMPEG_OPTIONS = (
    rf"-(?:y|vn|nostdin|nostats|hide_banner)|-(?:v|loglevel|threads|ab) \S+|-ar {_RATE}|-ac [12]"
    r"|-f (?:wav|flac)|-(?:acodec|c:a) pcm_(?:s16|s24|s32|f32)le|-map_channel 0\.0\.(?P<channel_from_0>\d)"
)


@dataclass
class _PipeEffect:
    """The channel selection and resampling that a command applies."""

    channel: int = -1
    min_sample_rate: float | None = None

    def apply_options(self, args: list[str], allowed: str) -> None:
        options = " ".join(args)
        while options:
            if not (match := re.match(f"(?:{allowed})(?: |$)", options)):
                raise SonantError(f"`{options[:60]}` may change the audio")
            options, groups = options[match.end() :], match.groupdict()
            if rate_text := groups.get("rate"):
                rate = float(rate_text.replace("k", "e3"))
                self.min_sample_rate = min(rate, self.min_sample_rate or rate)
            if groups.get("channel") and self.channel < 0:
                self.channel = int(groups["channel"]) - 1
            if groups.get("channel_from_0") and self.channel < 0:
                self.channel = int(groups["channel_from_0"])


def resolve_pipe_command(entry: ManifestEntry, command: str, resolver: PathResolver) -> ManifestEntry:
    """Returns a copy of `entry` with the recording that `command` decodes, or with `error` set."""
    effect = _PipeEffect()
    try:
        file, *later_inputs = (_parse_stage(args, effect) for args in _split_pipeline(command))
        if file in _STANDARD_STREAMS or any(name not in _STANDARD_STREAMS for name in later_inputs):
            raise SonantError("it must decode exactly one file")
        recording = resolver.resolve_recording(file)._replace(channel=effect.channel)
    except SonantError as error:
        return replace(entry, error=f"unsupported pipe command: {error}. Save its output as a file")
    return replace(entry, recording=recording, resampled_to=effect.min_sample_rate)


def _split_pipeline(command: str) -> list[list[str]]:
    command = re.sub(r"\s2> ?/dev/null", "", command).strip().removesuffix("|")
    command = _PROGRAM_DIRECTORY_VARIABLE.sub(r"\1", command)
    if syntax := _SHELL_SYNTAX.search(_QUOTED.sub("", command)):
        raise SonantError(f"it needs a shell for `{syntax[0]}`")
    try:
        stages = [shlex.split(stage) for stage in command.split("|")]
    except ValueError as error:
        raise SonantError("it has unbalanced quotes") from error
    if not all(len(args) > 1 for args in stages):
        raise SonantError("it has no input file")
    return stages


def _parse_stage(args: list[str], effect: _PipeEffect) -> str:
    program = args[0].rpartition("/")[2]
    if program not in _PROGRAM_PARSERS:
        raise SonantError(f"`{program}` is not one of {', '.join(_PROGRAM_PARSERS)}")
    return _PROGRAM_PARSERS[program](args[1:], effect)


def _make_single_file_parser(allowed: str) -> Callable[[list[str], _PipeEffect], str]:
    """For a program that takes options and a file, and writes to standard output."""

    def parse_args(args: list[str], effect: _PipeEffect) -> str:
        index = _find_input_index(args)
        effect.apply_options(args[:index] + args[index + 1 :], allowed)
        return args[index]

    return parse_args


def _parse_sox(args: list[str], effect: _PipeEffect) -> str:
    """`sox [options] input [options] - [effects]`; options before the input override its header."""
    index = _find_input_index(args)
    effect.apply_options(args[:index], _SOX_INPUT)
    if "-" not in (rest := args[index + 1 :]):
        raise SonantError("it does not write to standard output")
    effect.apply_options(rest[: rest.index("-")], _SOX_OUTPUT)
    effect.apply_options(rest[rest.index("-") + 1 :], _SOX_EFFECTS)
    return args[index]


def _parse_ffmpeg(args: list[str], effect: _PipeEffect) -> str:
    if "-i" not in args[:-2] or args[-1] not in _STANDARD_STREAMS:
        raise SonantError("it does not decode a file to standard output")
    index = args.index("-i")
    effect.apply_options(args[:index] + args[index + 2 : -1], _FFMPEG_OPTIONS)
    return args[index + 1]


def _find_input_index(args: list[str]) -> int:
    for index, arg in enumerate(args):
        if arg in ("-n", "--null"):
            raise SonantError("it synthesises its audio")
        if arg in _STANDARD_STREAMS or (re.match(r"[^-].*[./]", arg) and not re.fullmatch(r"[\d.]+k?", arg)):
            return index
    raise SonantError("it has no input file")


_PROGRAM_PARSERS = {
    "flac": _make_single_file_parser(_FLAC_OPTIONS),
    "sox": _parse_sox,
    "sph2pipe": _make_single_file_parser(_SPH2PIPE_OPTIONS),
    "ffmpeg": _parse_ffmpeg,
    "cat": _make_single_file_parser("-u"),
}
