use crate::support::*;
use futures_util::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use pollcatch::{Catcher, FutureExt};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

const KEY: &str = "pollcatch-test";

#[test]
fn every_file_arrives_though_the_store_stops_midway() {
    static FINISHED: AtomicUsize = AtomicUsize::new(0);
    let (dir, address) = (tempfile::tempdir().unwrap(), free_address());
    std::fs::create_dir_all(dir.path().join("data/profiles")).unwrap();
    let start_minio = || {
        let settings =
            [("MINIO_ROOT_USER", KEY), ("MINIO_ROOT_PASSWORD", KEY), ("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")];
        let mut minio = Command::new("minio");
        minio.args(["server", "data", "--quiet", "--address", &address]).envs(settings).env("HOME", dir.path());
        Process(minio.current_dir(&dir).stdout(Stdio::null()).spawn().unwrap())
    };
    // One for the `Catcher` and one for the test, since a client's connections belong to one runtime.
    let connect = || {
        let store = object_store::aws::AmazonS3Builder::new()
            .with_endpoint(format!("http://{address}"))
            .with_allow_http(true)
            .with_bucket_name("profiles")
            .with_access_key_id(KEY)
            .with_secret_access_key(KEY)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
        Arc::new(store.build().unwrap())
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let mut planted = 0;
    let mut block = || {
        runtime.block_on(async { std::thread::sleep(Duration::from_millis(30)) }.catch_polls("planted"));
        planted += 1;
    };

    let minio = start_minio();
    let catcher = Catcher::builder(dir.path().join("live.jfr"))
        .rotation(asprof::Rotation::new().every(Duration::from_secs(1)))
        .on_file(|_| _ = FINISHED.fetch_add(1, SeqCst))
        .upload(connect(), "shop")
        .start()
        .unwrap();
    eventually("two uploads", || (block(), catcher.counters().files_uploaded >= 2).1);
    drop(minio);
    let before = FINISHED.load(SeqCst);
    eventually("three files while it is down", || (block(), FINISHED.load(SeqCst) >= before + 3).1);
    assert!(catcher.counters().files_uploaded <= before as u64 + 1);
    let _minio = start_minio();
    eventually("the backlog's end", || catcher.counters().files_uploaded >= FINISHED.load(SeqCst) as u64);
    catcher.stop().unwrap();

    let (store, downloaded) = (connect(), dir.path().join("downloaded"));
    let objects: Vec<_> = runtime.block_on(store.list(None).try_collect()).unwrap();
    assert_eq!(objects.len(), FINISHED.load(SeqCst));
    for object in objects {
        let path = downloaded.join(object.location.as_ref());
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, runtime.block_on(async { store.get(&object.location).await?.bytes().await }).unwrap())
            .unwrap();
    }
    assert_eq!(json(&downloaded, "report . --json --label planted")[0]["long_polls"], planted);
}

#[test]
fn the_next_catcher_sends_what_the_last_could_not_and_a_large_file_goes_whole() {
    let (dir, store) = (tempfile::tempdir().unwrap(), Arc::new(object_store::memory::InMemory::new()));
    let (live, large) = (dir.path().join("live.jfr"), [&b"FLR\0"[..], &vec![7; 12 << 20]].concat());
    std::fs::write(&live, &large).unwrap();
    let down = object_store::aws::AmazonS3Builder::new()
        .with_endpoint(format!("http://{}", free_address()))
        .with_allow_http(true)
        .with_bucket_name("profiles")
        .with_access_key_id(KEY)
        .with_secret_access_key(KEY)
        .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
    let first = Catcher::builder(&live).upload(Arc::new(down.build().unwrap()), "shop").start().unwrap();
    eventually("a backlog", || first.counters().files_waiting == 1);
    first.stop().unwrap();

    let second = Catcher::builder(&live).upload(store.clone(), "shop").start().unwrap();
    eventually("both older files", || second.counters().files_uploaded == 2);
    second.stop().unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let objects: Vec<_> = runtime.block_on(store.list(None).try_collect()).unwrap();
    assert!(objects.len() == 3 && objects.iter().any(|object| object.size == large.len() as u64), "{objects:?}");
}
