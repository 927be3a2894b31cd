use crate::support::*;
use serde_json::Value;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use tempfile::TempDir;

/// A real PostgreSQL, and a downstream that takes 400 ms over a byte that is not zero.
struct Backends {
    port: String,
    database: String,
    downstream: String,
    _postgres: Process,
    _data: TempDir,
}

impl Backends {
    fn start() -> Backends {
        let data = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&data, std::fs::Permissions::from_mode(0o777)).unwrap();
        let command = |program: &str| {
            let mut command = Command::new(program);
            // PostgreSQL refuses to run as root.
            if data.path().metadata().unwrap().uid() == 0 {
                command.uid(65534).gid(65534);
            }
            command.args(["-D", "db"]).current_dir(&data).stdout(Stdio::null()).stderr(Stdio::null());
            command
        };
        assert!(command("initdb").args(["--no-sync", "--auth=trust", "--username=shop"]).status().unwrap().success());
        let port = free_address().rsplit(':').next().unwrap().to_string();
        let postgres = Process(command("postgres").args(["-h", "127.0.0.1", "-k", "", "-p", &port]).spawn().unwrap());
        let is_ready =
            || Command::new("pg_isready").args(["-q", "-h", "127.0.0.1", "-p", &port]).status().unwrap().success();
        eventually("PostgreSQL starts", is_ready);

        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let downstream = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || {
            for mut peer in listener.incoming().flatten() {
                let mut byte = [0];
                peer.read_exact(&mut byte).unwrap();
                std::thread::sleep(Duration::from_millis(if byte[0] == 0 { 1 } else { 400 }));
                peer.write_all(&byte).unwrap();
            }
        });
        let database = format!("host=127.0.0.1 port={port} user=shop dbname=postgres");
        Backends { port, database, downstream, _postgres: postgres, _data: data }
    }

    /// Runs the shop with these settings, and asks for the path this many times. With `RUN`, it is the plain shop.
    fn record(&self, settings: &[(&str, &str)], path: &str, count: usize) -> TempDir {
        let (dir, mut command) = (tempfile::tempdir().unwrap(), Command::new(env!("CARGO_BIN_EXE_shop")));
        if settings.contains(&("RUN", "yes")) {
            command = Command::new("pollcatch-decoder");
            command.args(["run", "--", env!("CARGO_BIN_EXE_plain_shop")]);
        }
        command.env("DATABASE", &self.database).env("DOWNSTREAM", &self.downstream).env("SERVER", "axum");
        let (shop, address) = Process::serve(command.envs(settings.iter().copied()), dir.path());
        for _ in 0..count {
            if settings.contains(&("SERVER", "tonic")) {
                let options = [
                    "--fail",
                    "--silent",
                    "--noproxy",
                    "*",
                    "--http2-prior-knowledge",
                    &format!("http://{address}{path}"),
                ];
                assert!(Command::new("curl").args(options).output().unwrap().status.success());
            } else {
                get(&address, path, "").unwrap();
            }
        }
        shop.terminate();
        dir
    }
}

fn is_at(place: &Value, mark: &str) -> bool {
    let line = include_str!("../../src/shop/mod.rs").lines().position(|line| line.ends_with(mark)).unwrap() + 1;
    place["line"] == line && place["file"].as_str().is_some_and(|file| file.ends_with("shop/mod.rs"))
}

#[test]
fn with_no_label_a_slow_query_and_a_slow_downstream_each_lead_with_their_line() {
    let backends = Backends::start();
    for (server, run, slow, mark) in [
        ("axum", "no", "query", "// queries"),
        ("axum", "no", "downstream", "// asks downstream"),
        ("axum", "yes", "query", "// queries"),
        ("axum", "yes", "downstream", "// asks downstream"),
        ("tonic", "no", "query", "// queries"),
        ("actix", "no", "downstream", "// asks downstream"),
    ] {
        let dir = backends.record(&[("SERVER", server), ("RUN", run), ("SLOW", slow)], "/quote", 100);
        let report = &json(dir.path(), "report . --json")[0];
        let first = &report["awaits"][0];
        assert!(is_at(&report["first"], mark) && is_at(first, mark), "{server} {run} {slow}: {}", report["lead"]);
        assert!(first["in_request"] == true && first["p99_ns"].as_u64().unwrap() > 350_000_000, "{first}");
    }
}

#[test]
fn a_locked_table_is_a_hang_at_the_query() {
    let (backends, dir) = (Backends::start(), tempfile::tempdir().unwrap());
    let psql = || {
        let mut psql = Command::new("psql");
        psql.args(["--quiet", "--no-align", "--tuples-only", &backends.database]);
        psql
    };
    assert!(psql().args(["-c", "CREATE TABLE prices AS SELECT 7 AS price"]).status().unwrap().success());
    let mut shop = Command::new(env!("CARGO_BIN_EXE_shop"));
    shop.env("DATABASE", &backends.database)
        .env("DOWNSTREAM", &backends.downstream)
        .env("SERVER", "axum")
        .env("SLOW", "table");
    let (shop, address) = Process::serve(&mut shop, dir.path());
    for _ in 0..50 {
        get(&address, "/quote", "").unwrap();
    }
    let mut locker = Process(psql().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    writeln!(locker.0.stdin.as_mut().unwrap(), "BEGIN; LOCK prices; SELECT 1;").unwrap();
    locker.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    for address in vec![address; 20] {
        std::thread::spawn(move || get(&address, "/quote", ""));
    }
    let is_stuck_at_query = || {
        let report = json(dir.path(), "report . --json").remove(0);
        is_at(&report["first"], "// queries") && report["lead"].to_string().contains("and still do")
    };
    eventually("the hang is found", is_stuck_at_query);
    drop(shop);
    assert!(is_stuck_at_query());
    assert_eq!(decoder(dir.path(), "check . --max-wait 1s").status.code(), Some(3));
}

#[test]
fn the_limits_of_sqlx_and_h2_are_known_and_a_late_reader_is_healthy() {
    let backends = Backends::start();
    let record = |scene: &str| {
        let (dir, url) =
            (tempfile::tempdir().unwrap(), format!("postgres://shop@127.0.0.1:{}/postgres", backends.port));
        let ran =
            Command::new(env!("CARGO_BIN_EXE_limits")).arg(scene).env("DATABASE_URL", url).current_dir(&dir).status();
        assert!(ran.unwrap().success());
        json(dir.path(), "report . --json").remove(0)
    };
    for (scene, mark, words) in
        [("sqlx", "// takes again from sqlx", "a sqlx pool"), ("h2", "// waits for the window", "an HTTP/2 window")]
    {
        let line = include_str!("../../src/bin/limits.rs").lines().position(|line| line.ends_with(mark)).unwrap() + 1;
        let report = record(scene);
        assert!(
            report["first"]["line"] == line && report["lead"].to_string().contains(words),
            "{}",
            report["findings"]
        );
    }
    assert_eq!(record("late_reader")["waits"], serde_json::json!([]));
}

#[test]
fn with_the_layer_a_loop_of_queries_leads_with_the_loop() {
    let dir = Backends::start().record(&[("LAYER", "yes")], "/cart", 3);
    let report = &json(dir.path(), "report . --json")[0];
    let (label, lead) = (&report["requests"][0], report["lead"].to_string());
    let part = &label["slowest"][0]["awaits"][0];
    assert!(label["label"] == "/cart" && label["count"] == 3 && part["count"].as_u64().unwrap() >= 1000, "{label}");
    assert!(is_at(&part["callers"][0], "// loops") && is_at(&report["first"], "// queries"), "{lead}");
    assert!(
        lead.contains("in a row") && !report["findings"].to_string().contains("spawn_blocking"),
        "{}",
        report["findings"]
    );
}

#[test]
fn the_healthy_shop_raises_no_alarm_and_is_a_baseline_for_the_slow_one() {
    let backends = Backends::start();
    let [healthy, slow] = ["nothing", "query"].map(|slow| backends.record(&[("SLOW", slow)], "/quote", 300));
    let report = &json(healthy.path(), "report . --json")[0];
    assert!(
        report["waits"] == serde_json::json!([]) && report["awaits"][0]["in_request"] == true,
        "{}",
        report["lead"]
    );
    let gate =
        |dir: &TempDir| decoder(dir.path(), &format!("check . --max 5s --baseline {}", healthy.path().display()));
    assert_eq!([gate(&healthy).status.code(), gate(&slow).status.code()], [Some(0), Some(3)]);
}
