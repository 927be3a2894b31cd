use crate::support::*;

#[test]
fn a_channel_a_condition_variable_and_a_join_are_no_locks() {
    let report = record("futexes").report();
    let kinds = [
        ("blocks on a channel", "channel"),
        ("blocks on a condition variable", "condvar"),
        ("joins a thread", "thread"),
    ];
    for (mark, kind) in kinds {
        let cause = at(&report["causes"], mark);
        assert!(cause["waited_on"][0]["kind"] == kind && cause["holders"] == serde_json::json!([]), "{cause}");
    }
}

#[test]
fn a_cause_that_holds_a_lock_says_so_and_is_not_sent_to_the_pool() {
    let report = record("held").report();
    let holder = at(&report["causes"], "works under the lock");
    assert!(is_at(&at(&report["causes"], "waits for the worker's lock")["holders"][0], "works under the lock"));
    assert!(
        holder["details"].to_string().contains("holds a lock")
            && holder["advice"].to_string().contains("outside the lock")
    );
    assert!(holder["folded_stack"].to_string().contains("while in std::thread::sleep"), "{holder}");
}

#[test]
fn a_second_read_behind_a_writer_is_told_as_that() {
    let scene = record("reads_twice");
    assert!(is_at(&scene.report()["first"], "reads again"));
    let report = scene.decode("report .");
    report.says(0, &["may hold it itself", "also waiting, to write:", "restocker", "at least"]);
    assert!(!report.out.contains("`await`"), "{}", report.out);
}
