"""The file of `serve --cutover`."""

import codecs

import pytest
import trustme

from gateway.cutover.plan import CutoverPlan, OldServer, Split
from gateway.server.settings import WorkerSettings
from tests.support.settings import worker_settings
from tritongate.supervisor.gateway.cutover_file import CutoverFile
from tritongate.supervisor.gateway.finishing import PlanInForce
from tritongate_core.errors import UserError

OLD = OldServer("https://old-host", "https://old-host")
PLAN = CutoverPlan(OLD, {"ranker": Split(OLD, 5, 0.5, 1e-4, None)})


def read(folder, content):
    (folder / "cutover.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return CutoverFile(folder / "cutover.yaml").read()


@pytest.mark.parametrize(
    "content",
    [
        "format: 1\nold: https://old-host\nservices:\n  ranker: {new_percent: 5, compare_percent: 0.5}\n",
        codecs.BOM_UTF8 + b"Old: 'HTTPS://Old-Host/ '\r\nSERVICES:\r\n  ranker: {newPercent: '5', compare-percent: .5}",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == PLAN


def test_an_empty_plan_has_to_be_spelt_out(tmp_path):
    assert read(tmp_path, "format: 1\nservices: {}").is_empty


def test_a_service_inherits_the_old_server_unless_it_names_its_own(tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    plan = read(
        tmp_path,
        """
        old: https://a:8501
        old_grpc: https://a:8500
        old_address: 10.0.0.5
        old_ca: ca.pem
        services: {same: , other: {old: "https://b"}, port: {old_grpc: "http://[::1]:9", rtol: 1e-2}}
        """,
    )
    ca = plan.old.ca
    assert "BEGIN CERTIFICATE" in ca
    assert plan.services["same"] == Split(
        OldServer("https://a:8501", "https://a:8500", ca, "10.0.0.5"), 0, 0, 1e-4, None
    )
    assert plan.services["other"].old == OldServer("https://b", "https://b", ca)
    assert (plan.services["port"].old.grpc_url, plan.services["port"].rtol) == ("http://[::1]:9", 0.01)
    worker_settings(cutover=plan).save(tmp_path)
    assert WorkerSettings.load(tmp_path).cutover == plan


def test_a_service_with_its_own_old_server_gets_neither_our_certificate_nor_the_open_door(tmp_path):
    trustme.CA().issue_cert("gateway").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    services = "{same: {take_over: off, fallback_after_ms: 250}, other: {old: 'https://b'}, shut: {open: no}}"
    plan = read(tmp_path, f"old: https://a\nold_cert: own.pem\nopen: true\nservices: {services}")
    same, other, shut = plan.services.values()
    assert "PRIVATE KEY" in same.old.key and "PRIVATE KEY" not in repr(plan)
    assert (same.old.is_open, same.take_over, same.fallback_after_ms) == (True, False, 250)
    assert (other.old, shut.old.is_open) == (OldServer("https://b", "https://b"), False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("format: 1", "at old: it is missing"),
        ("format: 1\nservices:", "or end the move with"),
        ("format: 2\nold: http://a", "upgrade Tritongate"),
        ("old: old-host", "at old: expected http://HOST"),
        ("old: http://a/api/predict/ranker", "leave out any path"),
        ("old: http://me:hunter2@a", "leave out any path or user"),
        ("old: http://a:99999", "at old: expected http://HOST"),
        ("old: http://999.1.1.1", "at old: expected http://HOST"),
        ("old: 'http://[1:2]'", "at old: expected http://HOST"),
        ("old_grpc: http://a:1", "at old: it is missing"),
        ("old: http://a\nold_address: b", "expected an IP address"),
        ("old: http://10.0.0.1\nold_address: 10.0.0.2", "already has an address"),
        ("old: https://a\nold_ca: none.pem", "at old_ca: .*none.pem"),
        ("services: {ranker: {new_percent: 5}}", "at services.ranker.old: it is missing"),
        ("old: http://a\nold_cert: c.pem", "at old_cert: a client certificate needs TLS"),
        ("old: https://a\nold_key: c.pem", "at old_cert: it is missing"),
        ("old: https://a\nold_cert: none.pem", "at old_cert: .*none.pem"),
        ("old: http://a\nservices: {ranker: {fallback_after_ms: 0}}", "fallback_after_ms: expected a whole number"),
        ("old: http://a\nservices: [ranker]", "expected names with values"),
        ("old: http://a\nservices: {ranker: 5}", "at services.ranker: expected keys with values"),
        ("old: http://a\nservices: {ranker: {new_percent: 101}}", "new_percent: expected a plain number from 0 to 100"),
        ("old: http://a\nservices: {ranker: {new_percent: 5 of 100}}", "expected a plain number"),
        ("old: http://a\nservices: {ranker: {rtol: nan}}", "rtol: expected a plain number"),
        ("old: http://a\nservices: {ranker: {new_precent: 5}}", "did you mean new_percent"),
        ("old: http://a\nservices: {ranker: {}, ranker: {}}", "given twice"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, content, message):
    with pytest.raises(UserError, match=message) as caught:
        read(tmp_path, content)
    assert "cutover.yaml" in str(caught.value) and "hunter2" not in str(caught.value)


def test_the_log_says_once_where_unlisted_calls_go_and_again_after_an_edit_of_that(tmp_path, caplog):
    caplog.set_level("INFO")
    (file := tmp_path / "cutover.yaml").write_text("old: http://a\nold_grpc: http://a:8500")
    in_force = PlanInForce(CutoverFile(file), tmp_path)
    for port in (8500, 8509):
        file.write_text(f"old: http://a\nold_grpc: http://a:{port}\nservices: {{ranker: }}")
        in_force.update()
    said = "Calls that the cut-over file does not list go to http://a, or to http://a:{} if they are gRPC"
    assert caplog.messages == [said.format(8500), said.format(8509)]
