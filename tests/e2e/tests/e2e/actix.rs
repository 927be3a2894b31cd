use crate::support::*;
use std::process::Command;

fn record(tasks: &str) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    let (service, address) =
        Process::serve(Command::new(env!("CARGO_BIN_EXE_actix_service")).env("POLLCATCH_TASKS", tasks), dir.path());
    for path in ["/invoice", "/export"].repeat(4) {
        get(&address, path, "").unwrap();
    }
    service.terminate();
    dir
}

#[test]
fn the_attribute_alone_gives_the_line_of_a_handler_and_of_a_body() {
    let report = &json(record("on").path(), "report . --json")[0];
    for mark in ["blocks the handler", "blocks the body"] {
        assert!(blames(report, include_str!("../../src/bin/actix_service.rs"), mark), "{mark}: {report}");
    }
    assert_eq!(report["coverage"]["partial"], false, "{report}");
}

#[test]
fn with_tasks_switched_off_check_does_not_pass() {
    let checked = decoder(record("off").path(), "check . --max 10s");
    let said = String::from_utf8_lossy(&checked.stderr);
    assert!(checked.status.code() == Some(1) && said.contains("Tasks are not covered"), "{said}");
}
