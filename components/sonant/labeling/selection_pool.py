"""The audio of a corpus that `sonant select` may choose from, as rows of the audio table with a `draft`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd

from sonant.corpus import tables
from sonant.corpus.manifest import ClipOrigin
from sonant.errors import SonantError
from sonant.labeling.pseudo_labels import NO_SPEECH
from sonant.text.languages import is_translation
from sonant.utils.console import log_message


class SelectionPool:
    def __init__(
        self, corpus: Path, source_languages: Mapping[str, str], excluded: Iterable[ClipOrigin] = ()
    ) -> None:
        """`source_languages` maps each source's name to its `lang`. `excluded` are earlier selections."""
        columns = ["id", "lang", "source_lang", "text"]
        texts = pd.read_parquet(corpus / tables.TEXT_FILE, columns=columns, filters=[("paired", "==", True)])
        self._audio = audio = pd.read_parquet(corpus / tables.AUDIO_FILE).merge(texts, "left", "id")
        if audio["external_bins"].any():
            raise SonantError("the corpus holds precomputed features, so it has no audio to transcribe")
        # A source of untranscribed audio often leaves `lang` at its default.
        spoken = texts["source_lang"].fillna(texts["lang"])
        declared = audio["source"].map(source_languages)
        audio["lang"] = audio["lang"].fillna(declared.where(declared.isin(spoken), spoken.mode()[0]))
        self.untranscribed = audio[(audio["split"] == "train") & audio["text"].isna()]
        self._excluded = defaultdict(list)
        for origin in excluded:
            self._excluded[origin.digest, origin.channel].append(origin)

    def list_speech_segments(self, pseudo_labels: pd.DataFrame) -> pd.DataFrame:
        """Joins the pseudo-labels that have speech to their recordings, and adds `group`."""
        labels = pseudo_labels[pseudo_labels["rejected"] != NO_SPEECH].rename(columns={"text": "draft"})
        clips = self.untranscribed.drop(columns=["start_s", "duration_s"])
        segments = labels[["id", "start_s", "duration_s", "draft", "words"]].merge(clips, on="id")
        segments = segments.drop_duplicates(["digest", "channel", "start_s"])
        if (is_held_out := self._match_held_out_groups(segments)).any():
            minutes = segments["duration_s"][is_held_out].sum() / 60
            log_message(f"Skipped {minutes:.1f} min from the speakers or recordings of dev and test.")
        segments = self._drop_excluded(segments[~is_held_out])
        return segments.assign(group=segments["speaker"].fillna(segments["digest"]), note="")

    def list_suspects(self, suspects: list[dict]) -> pd.DataFrame:
        """The rows of `suspects`, the output of `detect_label_errors`, with their transcripts as drafts."""
        table = pd.DataFrame(suspects, columns=["id", "reason", "hypothesis"], dtype=str)
        rows = table.merge(self._audio[self._audio["split"] == "train"], on="id").dropna(subset="text")
        languages = zip(rows["source_lang"].fillna(rows["lang"]), rows["lang"], strict=True)
        rows = self._drop_excluded(rows.loc[[not is_translation(*pair) for pair in languages]])
        notes = (
            "Suspected label error (" + rows["reason"] + "). The model's hypothesis: " + rows["hypothesis"]
        )
        return rows.assign(draft=rows["text"], note=notes)

    def _match_held_out_groups(self, segments: pd.DataFrame) -> pd.Series:
        """Flags the speakers and recordings that the corpus keeps out of its transcribed training data."""
        transcribed = self._audio.dropna(subset="text")
        is_train, matches = transcribed["split"] == "train", pd.Series(False, segments.index)
        for key in ("speaker", "digest") if is_train.any() else ():
            matches |= segments[key].isin(
                {*transcribed[key][~is_train].dropna()} - {*transcribed[key][is_train]}
            )
        return matches

    def _drop_excluded(self, rows: pd.DataFrame) -> pd.DataFrame:
        def is_excluded(digest: str, channel: int, start_s: float, duration_s: float) -> bool:
            return any(
                abs(origin.start_s + origin.duration_s / 2 - start_s - duration_s / 2)
                < max(origin.duration_s, duration_s) / 2
                for origin in self._excluded.get((digest, channel), ())
            )

        spans = rows[["digest", "channel", "start_s", "duration_s"]].itertuples(index=False)
        return rows.loc[[not is_excluded(*span) for span in spans]]
