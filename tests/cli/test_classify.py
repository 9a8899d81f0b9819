import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from nearvote.cli.printing import printable
from nearvote.index import Index
from nearvote.server import running
from tests import oracle
from tests.evaluation.support import plurality
from tests.voting.scenes import MEANS, cloud


def test_json_holds_the_brute_force_answer_and_a_server_prints_the_same(nearvote, shop):
    images = np.array([np.asarray(Image.open(file)) for file in shop])
    ids, distances = oracle.nearest(images, images, 3, "l2")
    labels = np.array([file.parent.name for file in shop])
    Path("photos/.DS_Store").write_text("junk")

    out = nearvote("classify shop photos --json --k 3").out
    rows = json.loads(out)
    assert [row["input"] for row in rows] == list(map(str, shop))
    assert [row["label"] for row in rows] == plurality(labels[ids]).tolist()
    assert [row["probability"] for row in rows] == [
        np.mean(labels[i] == row["label"]) for i, row in zip(ids, rows, strict=True)
    ]
    assert [[near["distance"] for near in row["neighbors"]] for row in rows] == distances.tolist()
    assert rows[0]["neighbors"][0] == {"id": 0, "name": "Bag/001.png", "label": "Bag", "distance": 0, "attributes": {}}
    with running({"shop": "shop"}) as server:
        assert nearvote(f"classify {server.address}/shop photos --json --k 3").out == out
        nearvote(f"classify {server.address}/shpo photos", fails="shpo")


def test_credentials_reach_the_server(nearvote, shop, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    for side in ("server", "client"):
        certificate = authority.issue_cert("127.0.0.1")
        certificate.cert_chain_pems[0].write_to_path(f"{side}.pem")
        certificate.private_key_pem.write_to_path(f"{side}.key")
    token = "a-long-enough-token-for-the-test"
    Path("token.txt").write_text(f"\ufeff{token}\r\n", "utf-8")
    files = {"tls_cert": Path("server.pem"), "tls_key": Path("server.key"), "tls_client_ca": Path("ca.pem")}
    with running({"shop": "shop"}, token=token, **files) as server:
        line = f"classify {server.address} {shop[0]} --tls-ca ca.pem --tls-cert client.pem --tls-key client.key"
        nearvote(line, fails="token")
        assert "Bag/001.png (Bag, 0)" in nearvote(f"{line} --token-file token.txt").out
        monkeypatch.setenv("NEARVOTE_TOKEN", token)
        assert "Bag/001.png (Bag, 0)" in nearvote(line).out


def test_the_table_has_a_line_for_each_input_and_marks_the_unknown(nearvote, shop):
    Image.new("L", (50, 40), 255).save("white.png")
    _, known, unknown = nearvote(f"classify shop {shop[-1]} white.png --max-distance 100 -k 1").out.splitlines()
    confidence = Index.open("shop").classify(shop[-1], 1).confidence.item()
    assert known.split() == [str(shop[-1]), "Trouser", f"{confidence:.2f}", "Trouser/010.png", "(Trouser,", "0)"]
    assert unknown.split()[:2] == ["white.png", "unknown"]


def test_top_gives_the_likeliest_labels_in_every_form(nearvote):
    points, classes = cloud(300, 1)
    index = Index.build(points, np.array(list("abcdefghijkl"))[classes])
    index.save("letters")
    np.save("between.npy", MEANS[:2].mean(axis=0))
    labels, chances = index.classify(np.load("between.npy"), 20).top(2)
    (best, other), (sure, less) = labels[0].tolist(), chances[0].tolist()
    line = "classify letters between.npy --top 2 -k 20"
    (row,) = json.loads(nearvote(f"{line} --json").out)
    assert row["top"] == [{"label": best, "confidence": sure}, {"label": other, "confidence": less}]
    assert row["confidence"] == sure
    (row,) = csv.DictReader(io.StringIO(nearvote(f"{line} --csv").out))
    assert (float(row["confidence"]), row["top_label_2"], float(row["top_confidence_2"])) == (sure, other, less)
    assert f"{other} ({less:.2f})" in nearvote(line).out


def test_an_npy_file_is_a_batch(nearvote):
    Index.build([[0, 0], [9, 9]], [-1, 7], k=1).save("points")
    np.save("queries.npy", [[8.0, 9.0], [0.0, 2.0]])
    first, second = Index.open("points").classify(np.load("queries.npy")).confidence
    assert nearvote("classify points queries.npy --csv").out.splitlines() == [
        "input,label,probability,known,id_1,name_1,label_1,distance_1,confidence",
        f"queries.npy[0],7,1.0,True,1,,7,1.0,{first}",
        f"queries.npy[1],-1,1.0,True,0,,-1,2.0,{second}",
    ]
    np.save("objects.npy", np.array([{}]))
    nearvote("classify points objects.npy", fails="objects.npy")


def test_unreadable_files_are_named_or_left_out_also_through_a_server(nearvote, shop):
    Path("photos/Bag/cut.png").write_bytes(shop[0].read_bytes()[:100])
    with running({"shop": "shop"}) as server:
        for target in ("shop", server.address):
            nearvote(f"classify {target} photos", fails="photos/Bag/cut.png")
            outcome = nearvote(f"classify {target} photos --skip-bad --json")
            assert [row["input"] for row in json.loads(outcome.out)] == list(map(str, shop))
            assert "cut.png" in outcome.err
            nearvote(f"classify {target} photos/Bag/cut.png --skip-bad", fails="no readable picture")


@pytest.mark.parametrize(
    ("label", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-2+3", "'-2+3"),
        ("a;=1+1", "a;'=1+1"),
        ("\t=1", "\\t=1"),
        ("a\r\n=1", "a\\r\\n=1"),
        ('T-shirt, "猫"', 'T-shirt, "猫"'),
    ],
)
def test_csv_cells_are_never_formulas(nearvote, label, cell):
    Index.build(np.zeros((1, 4, 4), np.uint8), [label], names=[label], k=1).save("index")
    Image.new("L", (4, 4)).save("+1.png")
    (row,) = csv.DictReader(io.StringIO(nearvote("classify index +1.png --csv").out))
    assert (row["input"], row["label"], row["name_1"], row["label_1"]) == ("'+1.png", cell, cell, cell)


def test_labels_cannot_steer_the_terminal(nearvote):
    label = "[bold]猫\x1b[2J\n\u202e"
    Index.build(np.zeros((1, 4, 4), np.uint8), [label], k=1).save("index")
    Image.new("L", (4, 4)).save("a.png")
    for line in ("classify index a.png", "info index"):
        assert "[bold]猫\\x1b[2J\\n\\u202e" in nearvote(line).out
    assert json.loads(nearvote("classify index a.png --json").out)[0]["label"] == label


@given(st.text(st.characters(exclude_categories=())))
def test_printable_text_is_one_line_that_can_be_encoded(text):
    shown = printable(text)
    assert len(shown.encode().decode().splitlines()) <= 1
    assert shown == text or not text.isprintable()
