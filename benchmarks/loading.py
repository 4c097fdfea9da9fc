"""Time and memory of `load_captions` at 12,000 and 120,000 rows, and of refusals under a memory cap.

Run `python benchmarks/loading.py`. Each case runs in a process of its own; imports are not counted.
"""

import csv
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

SIZES = (12_000, 120_000)
MEMORY_CAP = 512 << 20
Rows = list[tuple[str, str]]


def write_csv(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])


def write_csv_of_ids(path: Path, rows: Rows) -> None:
    write_csv(path, [(name.removesuffix(".jpg"), text) for name, text in rows])


def write_tokens(path: Path, rows: Rows) -> None:
    path.write_text("".join(f"{name}#0\t{text}\n" for name, text in rows), encoding="utf-8")


def write_json_lines(path: Path, rows: Rows) -> None:
    path.write_text("".join(json.dumps({"image": name, "text": text}) + "\n" for name, text in rows), encoding="utf-8")


def write_karpathy(path: Path, rows: Rows) -> None:
    """Five captions for each picture, as in `dataset_coco.json`."""
    images = [
        {"filename": name, "split": "train", "sentences": [{"tokens": text.split(), "raw": text, "sentid": 0}] * 5}
        for name, text in rows
    ]
    path.write_text(json.dumps({"images": images}), encoding="utf-8")


def write_parquet(path: Path, rows: Rows) -> None:
    import pandas

    pandas.DataFrame(rows, columns=["image", "caption"]).to_parquet(path)


def write_workbook(path: Path, rows: Rows) -> None:
    import openpyxl

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in [("image", "caption"), *rows]:
        sheet.append(row)
    book.save(path)


WRITERS = {
    "csv": write_csv,
    "csv_without_extensions": write_csv_of_ids,
    "tokens": write_tokens,
    "json_lines": write_json_lines,
    "karpathy": write_karpathy,
    "parquet": write_parquet,
    "xlsx": write_workbook,
}
TOO_MUCH = {
    "json_10_million_deep": lambda: "[" * 10_000_000,
    "csv_caption_of_50_mb": lambda: "image,caption\na.jpg," + "word " * 10_000_000,
    "json_caption_of_50_mb": lambda: json.dumps({"a.jpg": "word " * 10_000_000}),
    "token_caption_of_50_mb": lambda: "a.jpg#0\t" + "word " * 10_000_000,
    "csv_of_1_million_columns": lambda: "image,caption" + ",x" * 1_000_000 + "\na.jpg,a dog",
}


def peak_megabytes() -> float:
    # Unlike `ru_maxrss`, this does not start from the parent's peak.
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def measure_loading(path: Path) -> dict[str, float]:
    from dataset_scripts import load_captions

    memory, start = peak_megabytes(), time.process_time()
    train = load_captions(path)["train"]
    result = {"cpu_seconds": round(time.process_time() - start, 2), "megabytes": round(peak_megabytes() - memory)}
    assert len(train) in SIZES and Path(train[-1]["file"]).is_file()
    return result


def measure_refusal(path: Path) -> dict[str, Any]:
    from dataset_scripts.readers.annotations import read_annotations

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    start = time.process_time()
    try:
        read_annotations(path)
    except ValueError as error:
        return {"cpu_seconds": round(time.process_time() - start, 2), "message": str(error).replace(str(path), "FILE")}
    raise AssertionError(f"{path} was not refused")


def in_new_process(measure: Callable[[Path], dict], path: Path) -> dict:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, path).result()


def main() -> None:
    results: dict[str, dict] = {"loading": {kind: {} for kind in WRITERS}, "refusals": {}}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CAPTIONER_CACHE"] = f"{scratch}/cache"
        path = Path(scratch) / "annotations"
        path.with_name("images").mkdir()
        for size in SIZES:
            rows = [
                (f"{number:012}.jpg", f"A dog, number {number}, runs on the green grass.") for number in range(size)
            ]
            for name, _ in rows:
                (path.with_name("images") / name).touch()
            for kind, write in WRITERS.items():
                write(path, rows)
                results["loading"][kind][size] = in_new_process(measure_loading, path)
        for case, text in TOO_MUCH.items():
            path.write_text(text(), encoding="utf-8")
            results["refusals"][case] = in_new_process(measure_refusal, path)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
