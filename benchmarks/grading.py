"""The grader's rules against the labels of logs, such as FinanceBench's `results/*.jsonl`."""

import argparse
from collections import Counter
from pathlib import Path

from knowsteer_client.evaluation.logs import Log
from knowsteer_common.grading import VERDICTS, grade


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", type=Path)
    pairs = Counter(
        (row.verdict, grade(row.reply, row.answers, question=row.question))
        for row in Log(parser.parse_args().logs)
        if row.verdict
    )
    for verdict in VERDICTS:
        true, said = (sum(pairs[p] for p in pairs if p[side] == verdict) for side in (0, 1))
        if true or said:
            both = pairs[verdict, verdict]
            print(f"{verdict}: precision {both} of {said}, recall {both} of {true}")


if __name__ == "__main__":
    main()
