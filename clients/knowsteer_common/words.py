"""Where words begin and end, so that the server and the client find a name alike."""

import re

# Scripts written without spaces have no word boundary that a pattern could test.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
WORD = rf"[^\W_{UNSPACED}]"
MID_WORD = re.compile(f"(?<={WORD})(?={WORD})")
