"""Time and memory of `load_captions` and `score` at 12,000 and 120,000 rows, and of refusals under a memory cap.

Run `python benchmarks/loading.py`. Each case runs in a process of its own; imports are not counted.
"""

import csv
import gzip
import io
import json
import multiprocessing
import os
import resource
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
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


def write_gzipped_csv(path: Path, rows: Rows) -> None:
    write_csv(path, rows)
    path.write_bytes(gzip.compress(path.read_bytes()))


def write_chats(path: Path, rows: Rows) -> None:
    question = {"from": "human", "value": "<image>\nDescribe this image."}
    chats = [{"image": name, "conversations": [question, {"from": "gpt", "value": text}]} for name, text in rows]
    path.write_text(json.dumps(chats), encoding="utf-8")


def write_label_studio(path: Path, rows: Rows) -> None:
    tasks = [
        {
            "data": {"image": f"/data/upload/1/{name}"},
            "annotations": [{"result": [{"type": "textarea", "from_name": "caption", "value": {"text": [text]}}]}],
        }
        for name, text in rows
    ]
    path.write_text(json.dumps(tasks), encoding="utf-8")


def write_shard(path: Path, rows: Rows) -> None:
    with tarfile.open(path, "w") as archive:
        for name, text in rows:
            for member_name in (name, name.replace(".jpg", ".txt")):
                member = tarfile.TarInfo(member_name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))


def write_img2dataset(path: Path, rows: Rows) -> None:
    import pandas

    records = [(name[:-4], f"https://example.org/{name}", "success", text) for name, text in rows]
    pandas.DataFrame(records, columns=["key", "url", "status", "caption"]).to_parquet(path)


def write_msr_vtt(path: Path, rows: Rows) -> None:
    videos = [{"video_id": name[:-4], "split": "train"} for name, _ in rows]
    sentences = [{"video_id": name[:-4], "caption": text} for name, text in rows]
    path.write_text(json.dumps({"videos": videos, "sentences": sentences}), encoding="utf-8")


def write_msvd(path: Path, rows: Rows) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        header = ("VideoID", "Start", "End", "Language", "Description")
        csv.writer(file).writerows([header, *((*name[:-4].split("_"), "English", text) for name, text in rows)])


def write_vizwiz(path: Path, rows: Rows) -> None:
    images = [{"id": number, "file_name": name} for number, (name, _) in enumerate(rows)]
    captions = [{"image_id": number, "caption": text, "is_rejected": False} for number, (_, text) in enumerate(rows)]
    path.write_text(json.dumps({"images": images, "annotations": captions}), encoding="utf-8")


def write_two_views(path: Path, rows: Rows) -> None:
    records = [{"images": [rows[0][0], name], "caption": text} for name, text in rows]
    path.write_text(json.dumps(records), encoding="utf-8")


WRITERS = {
    "csv": write_csv,
    "csv_without_extensions": write_csv_of_ids,
    "tokens": write_tokens,
    "json_lines": write_json_lines,
    "karpathy": write_karpathy,
    "parquet": write_parquet,
    "xlsx": write_workbook,
    "gzipped_csv": write_gzipped_csv,
    "chat": write_chats,
    "label_studio": write_label_studio,
    "webdataset": write_shard,
    "img2dataset": write_img2dataset,
    "msr_vtt": write_msr_vtt,
    "msvd": write_msvd,
    "vizwiz": write_vizwiz,
    "two_views": write_two_views,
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
    assert len(train) in SIZES and Path(train[-1]["file"]).exists()
    return result


def measure_scoring(path: Path) -> dict[str, float]:
    from caption_cli.main import main

    files = ["--predictions", str(path.with_name("predictions")), "--references", str(path)]
    memory, start = peak_megabytes(), time.process_time()
    with redirect_stdout(io.StringIO()):
        assert main(["score", *files, "--metrics", "bleu"]) == 0
    return {"cpu_seconds": round(time.process_time() - start, 2), "megabytes": round(peak_megabytes() - memory)}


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
    results: dict[str, dict] = {"loading": {kind: {} for kind in WRITERS}, "scoring": {}, "refusals": {}}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["CAPTIONER_CACHE"] = f"{scratch}/cache"
        path = Path(scratch) / "annotations"
        path.with_name("images").mkdir()
        for size in SIZES:
            rows = [
                (f"{number:011}_0_5.jpg", f"A dog, number {number}, runs on the green grass.") for number in range(size)
            ]
            for name, _ in rows:
                (path.with_name("images") / name).touch()
            for kind, write in WRITERS.items():
                # img2dataset's table is named after its folder of pictures.
                own = path.with_name("images.parquet") if kind == "img2dataset" else path
                write(own, rows)
                results["loading"][kind][size] = in_new_process(measure_loading, own)
            # All of these files have one name.
            write_csv(path, [(f"case{number}/front.png", text) for number, (_, text) in enumerate(rows)])
            write_csv(path.with_name("predictions"), [(f"/scans/case{n}/front.png", f"a {n}") for n in range(size)])
            results["scoring"][size] = in_new_process(measure_scoring, path)
        for case, text in TOO_MUCH.items():
            path.write_text(text(), encoding="utf-8")
            results["refusals"][case] = in_new_process(measure_refusal, path)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
