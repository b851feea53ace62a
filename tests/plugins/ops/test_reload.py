import signal

from tests.plugins.ops.support import IDLE, TOKEN, logged, numbered


def test_sighup_restarts_only_what_changed_even_without_a_server(service):
    running = service({"subscribers": {"kept": IDLE, "changed": IDLE, "removed": IDLE}})
    running.until(lambda: running.output.count("subscribed to") == 3)
    running.write({"subscribers": {"kept": IDLE, "changed": IDLE | {"prefetch": 7}, "added": IDLE}})
    running.signal(signal.SIGHUP)
    running.until(lambda: running.output.count("subscribed to") == 5)
    running.until(lambda: "reloaded; changed: changed, removed, added" in running.output)
    assert (len(running.log.events("start")), len(running.log.events("stop"))) == (5, 2)
    assert "[kept] stopped" not in running.output
    assert running.stop() == 0


def test_a_bad_file_changes_nothing_and_a_good_one_can_change_the_token(service, http, tmp_path):
    good = {"ops": http.table, "subscribers": {"main": IDLE}}
    changed = good | {"subscribers": {"main": IDLE | {"prefetch": 7}}}
    running = service(good)
    http.until_code("/readyz", 200)
    running.config.write_text("[subscribers")
    running.signal(signal.SIGHUP)
    running.until(lambda: "reload refused, nothing changed" in running.output)
    assert "not valid TOML" in http.status()["reload_error"]
    assert http.get("/api/subscribers", None).json["reload_error"] is None
    (tmp_path / "quitter.py").write_text("raise SystemExit('no licence')")
    for document, cause in [
        ({**changed, "workers": 2}, "a change to workers needs a restart"),
        ({"subscribers": changed["subscribers"]}, "a change to ops.listen needs a restart"),
        (good | {"subscribers": {"main": IDLE | {"handler": "quitter"}}}, "no licence"),
    ]:
        running.write(document)
        answer = http.post("/api/reload")
        assert (answer.code, cause in answer.text) == (409, True), answer.text
    assert http.metric("reload_failed") == 1
    assert (http.get("/readyz").code, running.log.events("stop")) == (200, [])

    running.write(good | {"ops": http.table | {"token": "a-new-token-for-the-tests\n"}})
    assert http.post("/api/reload").json == {"changed": []}
    assert http.metric("reload_failed") == 0
    assert http.post("/api/subscribers/main/pause", TOKEN).code == 401
    assert http.post("/api/subscribers/main/pause", "a-new-token-for-the-tests").code == 200


def test_pausing_stopping_and_reloading_under_load_lose_and_repeat_nothing(broker, service, http):
    def document(concurrency):
        table = logged(broker, concurrency=concurrency, params={"sleep": 0.002})
        return {"ops": http.table, "subscribers": {"main": table}}

    def after_more_work(step):
        sent.extend(bodies := numbered(200, f"{len(sent)}-"))
        broker.publish(*bodies)
        handled = len(running.log.bodies())
        running.until(lambda: len(running.log.bodies()) > handled)
        step()

    def reload():
        running.write(document(4))
        assert http.post("/api/reload").json == {"changed": ["main"]}

    sent = []
    running = service(document(1))
    http.until_code("/readyz", 200)
    after_more_work(lambda: [http.act("pause"), http.until(running=0), http.act("resume")])
    after_more_work(lambda: [http.act("stop"), http.act("start")])
    after_more_work(reload)
    http.until(handled=len(sent))
    assert running.stop() == 0
    assert sorted(running.log.bodies()) == sorted(sent)
    broker.expect_held(0)
