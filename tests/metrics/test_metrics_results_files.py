"""Reading and writing COCO results files."""

import json
from dataclasses import astuple

import numpy as np
import pytest
from metric_cases import build_dataset, convert_coco_case, generate_tied_coco_case
from pycocotools.coco import COCO

from divalign_cli.datasets.results import ImageResults, coco_json, read_results, write_results
from divalign_cli.errors import InputError

GROUND_TRUTH = build_dataset(
    {
        "images": [
            {"id": 4, "file_name": "day/a.jpg"},
            {"id": 7, "file_name": "night/b.jpg"},
            {"id": 9, "file_name": "night/a.jpg"},
            {"id": 11, "file_name": "caf\u00e9.jpg"},
        ],
        "categories": [
            {"id": 1, "name": "bus"},
            {"id": 3, "name": "car"},
            {"id": 4, "name": "v\u00e9lo"},
        ],
        "annotations": [],
    }
)
BOX_FIELDS = {"bbox": [1, 2, 3.5, 4], "score": 0.5}
VALID_RECORD = {"image_id": 7, "category_id": 3, **BOX_FIELDS}


@pytest.fixture(params=[1, 10_000], ids=["many-batches", "one-batch"])
def read_content(tmp_path, monkeypatch, request):
    monkeypatch.setattr(coco_json, "BATCH_BYTES", request.param)

    def write_and_read(content, encoding="utf-8"):
        path = tmp_path / "detections.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return [column.tolist() for column in astuple(read_results(path, GROUND_TRUTH))[:4]]

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        pytest.param([VALID_RECORD | {"segmentation": {"counts": "x"}}], id="other-fields"),
        pytest.param([VALID_RECORD | {"area": float("nan")}], id="nan-in-another-field"),
        pytest.param([VALID_RECORD | {"image_id": "007", "category_id": "3"}], id="text-ids"),
        pytest.param([VALID_RECORD | {"image_id": 7.0, "category_id": 3.0}], id="float-ids"),
        pytest.param([VALID_RECORD | {"score": "0.5"}], id="quoted-score"),
        pytest.param([VALID_RECORD | {"image_id": "b", "category_id": "car"}], id="names-for-ids"),
        pytest.param([{"file_name": "night/b.jpg", "category": "car", **BOX_FIELDS}], id="predict"),
        pytest.param(
            [VALID_RECORD | {"file_name": r"C:\x\night\b.jpg", "image_id": 4}],
            id="file-name-overrides-id",
        ),
        pytest.param({"annotations": [VALID_RECORD]}, id="object"),
        pytest.param(
            {
                "images": [{"id": 4, "file_name": "b.jpg"}],
                "categories": [{"id": 1, "name": "car"}],
                "annotations": [{"image_id": 4, "category_id": 1, **BOX_FIELDS}],
            },
            id="object-with-its-own-ids",
        ),
    ],
)
def test_equivalent_record_formats_give_same_detection(read_content, content):
    assert read_content(content) == [[1], [[1, 2, 4.5, 6]], [0.5], [1]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_utf8_bom_and_utf16(read_content, encoding):
    assert read_content([VALID_RECORD], encoding) == read_content([VALID_RECORD])


def test_names_match_across_unicode_normal_forms(read_content):
    assert read_content([{"file_name": "cafe\u0301.jpg", "category": "ve\u0301lo", **BOX_FIELDS}])[
        ::3
    ] == [
        [3],
        [2],
    ]


@pytest.mark.parametrize("extra", ["}, {", [{}, {}]], ids=["in-text", "in-a-list"])
def test_record_containing_separator_is_not_split(read_content, extra):
    records = [VALID_RECORD | {"score": score} for score in range(5)]
    records[2]["extra"] = extra
    assert read_content(records)[2] == [0, 1, 2, 3, 4]


def test_reads_empty_list(read_content):
    assert read_content([]) == [[], [], [], []]


@pytest.mark.parametrize(
    ("invalid_record", "message"),
    [
        (VALID_RECORD | {"image_id": 5}, "record 2 has image_id 5.*ids include 4, 7, 9"),
        (VALID_RECORD | {"image_id": float("nan")}, "record 2 has image_id 'NaN'"),
        (VALID_RECORD | {"category_id": 0}, "record 2 has category_id 0.*1 bus, 3 car"),
        ({"category_id": 3, **BOX_FIELDS}, 'record 2 has no "image_id"'),
        (VALID_RECORD | {"score": float("nan")}, "record 2 .*score that is not a finite"),
        (VALID_RECORD | {"bbox": [0, 0, float("inf"), 1]}, "record 2 .*bbox that is not finite"),
        (VALID_RECORD | {"bbox": [5, 5, -1, 1]}, "record 2 .*negative width or height"),
        (VALID_RECORD | {"bbox": [1, 2, 3]}, 'record 2, "bbox": .*length 4'),
        (VALID_RECORD | {"score": None}, 'record 2, "score"'),
        ({"image_id": 7, "category_id": 3, "bbox": [1, 2, 3, 4]}, "record 2: .*`score`"),
    ],
)
def test_error_identifies_invalid_record(read_content, invalid_record, message):
    with pytest.raises(InputError, match=message):
        read_content([VALID_RECORD, invalid_record])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([VALID_RECORD | {"file_name": "a.jpg"}], "fits several images"),
        ([VALID_RECORD | {"file_name": "c.jpg"}], 'file "c.jpg", which truth.json does not have'),
        (
            [VALID_RECORD | {"file_name": f"{directory}/b.jpg"} for directory in ("night", "fog")],
            "only one image",
        ),
        ([VALID_RECORD | {"category": "cars"}], 'Did you mean "car"'),
        (f"[\n{json.dumps(VALID_RECORD)},\n{{", "not valid JSON.*line 3"),
        ("", "not valid JSON"),
        ({"detections": []}, "A results file is a list"),
    ],
)
def test_rejects_invalid_file(read_content, content, message):
    with pytest.raises(InputError, match=message):
        read_content(content)


def test_rejects_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read the detections in .*absent\.json"):
        read_results(tmp_path / "absent.json", GROUND_TRUTH)


@pytest.mark.parametrize("format_id", [int, "frame-{}".format], ids=["number-ids", "text-ids"])
def test_written_results_round_trip_and_load_in_pycocotools(tmp_path, format_id):
    document, records = generate_tied_coco_case(0)
    for image in document["images"]:
        image["id"] = format_id(image["id"])
    for record in records + document["annotations"]:
        record["image_id"] = format_id(record["image_id"])
    ground_truth, table = convert_coco_case(document, records)
    order = np.argsort(table.image_indices, kind="stable")
    table, records = table.select_rows(order), [records[row] for row in order]
    images = [
        ImageResults(name, image["id"], table.get_image_detections(index))
        for index, (name, image) in enumerate(
            zip(ground_truth.file_names, document["images"], strict=True)
        )
    ]
    write_results(
        tmp_path / "detections.json", images, ground_truth.classes, ground_truth.category_ids
    )

    np.testing.assert_equal(
        astuple(read_results(tmp_path / "detections.json", ground_truth)), astuple(table)
    )
    coco = COCO()
    coco.dataset = document | {"info": {}}
    coco.createIndex()
    loaded_records = coco.loadRes(str(tmp_path / "detections.json")).dataset["annotations"]
    assert [{key: record[key] for key in VALID_RECORD} for record in loaded_records] == records
