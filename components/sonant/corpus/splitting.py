"""Holds out dev and test sets that no source provides, with assignments that are stable as a corpus grows.

A group's split is a hash of its key. Groups are speakers, else recordings if there are too few speakers,
else segments. That choice, and the groups moved to fill, cap or balance a split,
depend on the rest of the corpus, so they are persisted in `SplitState`.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import BaseModel, ValidationError

from sonant.corpus.languages import get_translation_lang
from sonant.corpus.segments import Segment
from sonant.corpus.settings import IngestSettings, Source, Split
from sonant.corpus.split_balance import rebalance_splits, warn_wide_interval
from sonant.errors import SonantError
from sonant.utils.atomic_write import write_text_atomic

_MIN_RECORDINGS = 3  # one for each split
_MAX_HELD_OUT_FRACTION = 1 / 4  # of the audio, per split; the cap is max(this, 2 * the requested fraction)


class SplitState(BaseModel):
    """The contents of splits.json: assignments that the hash does not determine."""

    format_version: Literal[1] = 1
    drawn: bool = False  # whether dev or test has been held out yet
    divided: list[str] = []  # speakers split by recording, and recordings split by segment
    moved: dict[str, Split] = {}  # groups that fill or balance a split, or are too large to hold out
    halved: dict[str, Split] = {}  # the groups of `dev+test` sources
    drawn_from: list[str] = []  # sources with `split: train`, if no other source could be held out

    @classmethod
    def load(cls, path: Path) -> "SplitState":
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except ValidationError as error:
            raise SonantError(f"{path} is corrupt; restore it, or delete it to reassign splits") from error

    def save(self, path: Path) -> None:
        if self.drawn or self.halved:
            write_text_atomic(path, self.model_dump_json(indent=1) + "\n")


def assign_splits(
    segments: list[Segment], sources: dict[str, Source], settings: IngestSettings, state: SplitState
) -> tuple[list[str], list[str]]:
    """Sets the split of every transcribed segment, and updates `state`.

    Returns two lists of messages: warnings, and the WER intervals to expect on small drawn splits.
    """
    transcribed = [segment for segment in segments if segment.transcribed]
    if not any(segment.has_text for segment in transcribed):
        raise SonantError(
            "no source has transcribed audio, which training requires; check each with `sonant inspect`"
        )
    for name in (name for name, source in sources.items() if source.split == "dev+test"):
        _split_dev_test([segment for segment in transcribed if segment.source == name], state)
    # Clips of `sonant select` are chosen for one model's errors, so they would bias dev and test.
    unselected = [segment for segment in transcribed if not segment.entry.origin]
    pool, notes = _select_training_pool(unselected or transcribed, sources, state)
    pool_ids, undeclared_ids = set(map(id, pool)), {id(segment) for segment in pool if not segment.split}
    provided = {segment.split for segment in transcribed if id(segment) not in pool_ids}
    fractions: dict[Split, float] = {"dev": settings.dev_share, "test": settings.test_share}
    requested = {split: fraction for split, fraction in fractions.items() if split not in provided}
    for segment in pool:
        segment.split = "train"
    notes += _warn_held_out_sources(transcribed, sources)
    intervals: list[str] = []
    if requested:
        groups = _group_segments(pool, settings.min_speakers, state)
        _hold_out_groups(groups, requested, "train" in provided, state)
        state.drawn = True
        state.drawn_from = sorted({segment.source for segment in pool if sources[segment.source].split})
        notes += _warn_speaker_overlap(groups, " and ".join(requested), settings.min_speakers)
        intervals += [note for split in requested for note in warn_wide_interval(split, groups)]
    for versions in _group_translations(transcribed, sources):
        _unify_splits(versions, pool_ids, undeclared_ids)
    return notes, intervals


def _group_translations(segments: list[Segment], sources: dict[str, Source]) -> list[list[Segment]]:
    """Groups the segments with identical audio, where at least one is a translation."""
    versions: dict[tuple, list[Segment]] = {
        segment.content_key: []
        for segment in segments
        if get_translation_lang(segment.entry, sources[segment.source])
    }
    for segment in segments if versions else ():
        versions.get(segment.content_key, []).append(segment)
    return list(versions.values())


def _unify_splits(versions: list[Segment], pool_ids: set[int], undeclared_ids: set[int]) -> None:
    """Moves all versions to the split of a held-out one.

    A declared training segment never joins a provided dev or test set; `remove_leaks` excludes it.
    """
    held_out = [segment for segment in versions if segment.split != "train"]
    if reference := min(held_out, key=lambda segment: id(segment) in pool_ids, default=None):
        for segment in versions:
            if id(segment) in (pool_ids if id(reference) in pool_ids else undeclared_ids):
                segment.split = reference.split


def _split_dev_test(segments: list[Segment], state: SplitState) -> None:
    """Assigns half of the speakers to test; with fewer than two, half of the recordings or segments.

    A segment stays with the finest of its groups that is in `state`. New groups even out the halves.
    """
    key_functions = [_get_speaker_key, _get_recording_key, _get_segment_key]
    while len(key_functions) > 1 and len(set(map(key_functions[0], segments))) < 2:
        key_functions.pop(0)
    get_group = key_functions[0]
    names = [
        next((key for get_key in key_functions[::-1] if (key := get_key(segment)) in state.halved), None)
        for segment in segments
    ]
    if len({state.halved[name] for name in names if name is not None}) < 2:  # a half would be empty
        names = [None] * len(segments)
    known = set(names) - {None}
    groups = [
        get_group(segment) if name is None else name for segment, name in zip(segments, names, strict=True)
    ]
    new_groups = sorted(set(groups) - known, key=_hash_to_unit_interval)
    dev_count = (len(set(groups)) + 1) // 2 - sum(state.halved[name] == "dev" for name in set(groups) & known)
    for index, name in enumerate(new_groups):
        state.halved[name] = "dev" if index < dev_count else "test"
    for segment, name in zip(segments, groups, strict=True):
        segment.split = state.halved[name]


def _select_training_pool(
    segments: list[Segment], sources: dict[str, Source], state: SplitState
) -> tuple[list[Segment], list[str]]:
    """The segments eligible for holding out. Sources with `split: train` are used only as a fallback."""
    training = [segment for segment in segments if segment.split in (None, "train")]
    if training:
        names = {name for name, source in sources.items() if not source.split or name in state.drawn_from}
        return [segment for segment in training if segment.source in names] or training, []
    pool = [segment for segment in segments if not sources[segment.source].split]
    return pool, ["The source names declare only dev or test data, so it is re-split for training."] * bool(
        pool
    )


def _warn_held_out_sources(segments: list[Segment], sources: dict[str, Source]) -> list[str]:
    """A name such as `my_test_calls` may unintentionally exclude a whole source from training."""
    splits = defaultdict(set)
    for segment in segments:
        splits[segment.source].add(segment.split)
    return [
        f"{name}: its name or rows assign all data to {split}. To train on it, set `split: train`."
        for name, values in splits.items()
        for split in ("dev", "test")
        if values == {split} and not sources[name].split
    ]


def _get_speaker_key(segment: Segment) -> str:
    # By Kaldi convention, a speaker id equal to the utterance id means an unknown speaker.
    return f"speaker {segment.entry.speaker}" if segment.entry.speaker not in (None, segment.entry.id) else ""


def _get_recording_key(segment: Segment) -> str:
    # The file digest, since the decoded samples of lossy audio differ between decoders.
    return f"recording {segment.digest}"


def _get_segment_key(segment: Segment) -> str:
    if segment.is_aligned:  # an aligned recording is never divided between splits
        return f"{_get_recording_key(segment)} aligned"
    return f"segment {segment.digest} {segment.start_s:.2f}"


def _group_segments(
    segments: list[Segment], min_speakers: int, state: SplitState
) -> dict[str, list[Segment]]:
    groups: dict[str, list[Segment]] = defaultdict(list)
    divided = set(state.divided)
    for get_key, min_count in (
        (_get_speaker_key, min_speakers),
        (_get_recording_key, _MIN_RECORDINGS),
        (_get_segment_key, 0),
    ):
        divided |= _find_undersized_groups(segments, get_key, min_count)
        remaining: list[Segment] = []
        for segment in segments:
            name = get_key(segment)
            (groups[name] if name and name not in divided else remaining).append(segment)
        segments = remaining
    state.divided = sorted(divided)
    return groups


def _find_undersized_groups(
    segments: list[Segment], get_key: Callable[[Segment], str], min_count: int
) -> set[str]:
    """The groups that appear only in sources with fewer than `min_count` groups."""
    names = defaultdict(set)
    for segment in segments:
        if name := get_key(segment):
            names[segment.source].add(name)
    undersized = {name for values in names.values() if len(values) < min_count for name in values}
    return undersized.difference(*(values for values in names.values() if len(values) >= min_count))


def _hash_to_unit_interval(name: str) -> float:
    return xxhash.xxh3_64_intdigest(name.encode()) / 2**64


def _get_hashed_split(name: str, requested: dict[Split, float]) -> Split:
    """Dev and test use opposite ends of the hash range, so their fractions are independent."""
    position = _hash_to_unit_interval(name)
    if position < requested.get("dev", 0):
        return "dev"
    return "test" if 1 - position < requested.get("test", 0) else "train"


def _hold_out_groups(
    groups: dict[str, list[Segment]], requested: dict[Split, float], has_train: bool, state: SplitState
) -> None:
    splits = {name: _get_hashed_split(name, requested) for name in groups}
    allowed = (*requested, "train")
    splits |= {name: split for name, split in state.moved.items() if name in groups and split in allowed}
    total_s = sum(segment.duration_s for segments in groups.values() for segment in segments)
    fractions = {
        name: sum(segment.duration_s for segment in segments) / total_s for name, segments in groups.items()
    }
    if not state.drawn:
        for name in _find_excess_groups(splits, fractions, requested):
            splits[name] = state.moved[name] = "train"
    scorable = [name for name, segments in groups.items() if any(segment.has_text for segment in segments)]
    hash_targets: dict[Split, float] = {"train": 0.5, "dev": 0, "test": 1}
    for split, target in hash_targets.items():
        needed = not has_train if split == "train" else split in requested
        if needed and all(splits[name] != split for name in scorable):
            donors = _find_donor_groups(scorable, splits, has_train)
            name = min(
                donors,
                key=lambda name: (
                    fractions[name] > _MAX_HELD_OUT_FRACTION,
                    abs(_hash_to_unit_interval(name) - target),
                ),
            )
            splits[name] = state.moved[name] = split
    if not state.drawn:
        candidates = {name: fractions[name] for name in sorted(scorable, key=_hash_to_unit_interval)}
        moved = rebalance_splits(splits, candidates, requested)
        splits |= moved
        state.moved |= moved
    for name, segments in groups.items():
        for segment in segments:
            segment.split = splits[name]


def _find_excess_groups(
    splits: dict[str, Split], fractions: dict[str, float], requested: dict[Split, float]
) -> list[str]:
    """The groups over a split's cap: with few or unbalanced groups, a hash may hold out most audio."""
    capacity = {split: max(_MAX_HELD_OUT_FRACTION, 2 * fraction) for split, fraction in requested.items()}
    excess = []
    for name in sorted((name for name in splits if splits[name] in requested), key=_hash_to_unit_interval):
        if fractions[name] > capacity[splits[name]]:
            excess.append(name)
        else:
            capacity[splits[name]] -= fractions[name]
    return excess


def _find_donor_groups(names: list[str], splits: dict[str, Split], has_train: bool) -> list[str]:
    """The groups of the first split that stays non-empty after losing one."""
    for split in ("train", "dev", "test"):
        members = [name for name in names if splits[name] == split]
        if len(members) > (0 if split == "train" and has_train else 1):
            return members
    raise SonantError(
        "too little transcribed audio to fill train, dev and test: each needs a distinct utterance or "
        f"aligned recording, but there are only {len(names)}"
    )


def _warn_speaker_overlap(groups: dict[str, list[Segment]], requested: str, min_speakers: int) -> list[str]:
    reasons = {
        "recording": f"fewer than {min_speakers} speaker ids, so recordings are held out as "
        f"{requested} instead. Scores will be optimistic for unseen speakers.",
        "segment": f"too few speakers and recordings, so segments of a recording are held out as {requested} "
        "instead. Scores will be optimistic for unseen speakers and acoustic conditions.",
    }
    used = {
        (segment.source, name.partition(" ")[0]) for name, segments in groups.items() for segment in segments
    }
    return [f"{source}: {reasons[kind]}" for source, kind in sorted(used) if kind in reasons]
